"""Moves the state that an optimizer keeps for one weight, whatever it is made of."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from snugfit.internal.devices import host_zeros
from snugfit.internal.operators import substitute


def on_device(state: dict[str, Any], device: torch.device, stays: Collection[str] = ()) -> dict[str, Any]:
    """The entries named in `stays` are counters that the optimizer wants on the CPU."""
    moved = _mapped(state, lambda each, _: each.to(device, non_blocking=each.is_cpu), None)
    return {name: state[name] if name in stays else value for name, value in moved.items()}


def on_host(
    state: dict[str, Any], device: torch.device, earlier: dict[str, Any] | None = None
) -> dict[str, Any]:
    """In the pinned memory of `earlier`, where that suits. Numbers stay where they are."""

    def moved(tensor: Tensor, old: Any) -> Tensor:
        if not tensor.ndim or tensor.layout is not torch.strided or tensor is old:
            return tensor
        is_reused = type(old) is Tensor and (old.shape, old.dtype) == (tensor.shape, tensor.dtype)
        if not (is_reused and old.is_cpu and not old.untyped_storage().resizable()):
            old = host_zeros(tensor.numel(), tensor.dtype, device).view(tensor.shape)
        return old.copy_(tensor)  # type: ignore[no-any-return]

    return _mapped(state, moved, earlier)  # type: ignore[no-any-return]


def _mapped(value: Any, function: Callable[[Tensor, Any], Tensor], old: Any) -> Any:
    """`function` gets each plain tensor, with the one that is in its place in `old`."""
    if type(value) is dict:
        olds = old if isinstance(old, dict) else {}
        return {name: _mapped(each, function, olds.get(name)) for name, each in value.items()}
    if not isinstance(value, Tensor):
        return substitute(value, Tensor, lambda each: _mapped(each, function, None))
    if not hasattr(value, "__tensor_flatten__"):
        return function(value, old)
    names, context = value.__tensor_flatten__()
    inner = {name: _mapped(getattr(value, name), function, getattr(old, name, None)) for name in names}
    return type(value).__tensor_unflatten__(inner, context, value.shape, value.stride())  # type: ignore[attr-defined]
