"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    import torch

    from snugfit.plugin import Call


@hookimpl
def snugfit_offload(
    call: Call,
    optimizer: torch.optim.Optimizer | None,
    device_budget: int | float | str,
    host_budget: int | float | str,
    dtype: torch.dtype | None,
    max_grad_norm: float | None,
) -> tuple[Any, Any]:
    from snugfit_elixir_chunk._offload.setup import offload

    return offload(call, optimizer, device_budget, host_budget, dtype, max_grad_norm)
