"""The hooks that this package answers."""

from __future__ import annotations

from collections.abc import Mapping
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
    from snugfit.internal.planning import DeviceOptions, window_onto
    from snugfit_elixir_chunk._offload.owner import DeviceOwner

    owner = DeviceOwner(
        call.function, None, DeviceOptions(optimizer, device_budget, host_budget, dtype, max_grad_norm)
    )
    owner.offload(call)
    return window_onto(owner.model, owner), optimizer


@hookimpl
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    if type(target) is not dict or (options["device_budget"] is None and options["device"] is None):
        return None
    import torch

    from snugfit_elixir_chunk._turns.models import ModelsInTurn

    if not target or not all(isinstance(each, torch.nn.Module) for each in target.values()):
        found = ", ".join(f"{name}: {type(each).__name__}" for name, each in target.items())
        raise TypeError(f"A dict must hold the modules that take turns on a device, but got {{{found}}}.")
    return ModelsInTurn(target, options)


@hookimpl
def snugfit_fit_device(
    model: torch.nn.Module,
    device: torch.device | None,
    optimizer: torch.optim.Optimizer | None,
    device_budget: int | float | str,
    host_budget: int | float | str,
    dtype: torch.dtype | None,
    max_grad_norm: float | None,
) -> Any:
    from snugfit.internal.planning import DeviceOptions, window_onto
    from snugfit_elixir_chunk._offload.owner import DeviceOwner

    owner = DeviceOwner(
        model, device, DeviceOptions(optimizer, device_budget, host_budget, dtype, max_grad_norm)
    )
    return window_onto(owner.model, owner)
