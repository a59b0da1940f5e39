"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from pathlib import Path

    import torch

    from snugfit.plugin import Call, Capture


@hookimpl
def snugfit_capture(call: Call) -> Capture:
    from snugfit_fx_tracing._capture import RecordedCall

    return RecordedCall(call, folds=not call._stays_flat)


@hookimpl
def snugfit_lazy_values(model: torch.nn.Module) -> Mapping[str, Callable[[], torch.Tensor]]:
    from snugfit_fx_tracing._lazy.values import lazy_values

    return lazy_values(model)


@hookimpl
def snugfit_load_safetensors(model: torch.nn.Module, path: Path, strict: bool) -> list[str]:
    from snugfit_fx_tracing._lazy.checkpoint import point_at

    return point_at(model, path, strict)
