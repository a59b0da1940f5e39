"""While a constructor runs, makes recorded tensors behave to Python as CPU tensors.

Torch, transformers and timm all skip initialisation when they see the meta device. Some of torch's methods
also drop Python data on its way to that device, before any operator runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger

_CPU = torch.device("cpu")


class Disguise(TorchFunctionMode):
    in_recorded_call = False
    """One of torch's functions is running, with a recorded tensor among its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.unseen: list[Tensor] = []
        """Written by a recorded operator that did not pass through here, such as `set_`."""

    def clear_unseen(self) -> None:
        """Torch counts a write after its operator has returned, so the recorder cannot clear the count."""
        while self.unseen:
            private.clear_version(self.unseen.pop())

    def __exit__(self, *error: Any) -> None:
        self.clear_unseen()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.clear_unseen()
        recorded = _recorded((args, kwargs))
        if not recorded:
            return _with_clear_versions(func(*args, **kwargs))
        if func in _ANSWERS:
            return _ANSWERS[func]
        ledger.notice_writes(recorded)
        before, self.in_recorded_call = self.in_recorded_call, True
        try:
            handler = _HANDLERS.get(func)
            return _with_clear_versions(handler(func, *args, **kwargs) if handler else func(*args, **kwargs))
        finally:
            self.in_recorded_call = before
            _with_clear_versions(args if func == private.SET_DATA else recorded)


def _recorded(tree: Any) -> list[Tensor]:
    return [tensor for tensor in private.instances(tree, Tensor) if ledger.entry_of(tensor)]


def _with_clear_versions(tree: Any) -> Any:
    for tensor in _recorded(tree):
        private.clear_version(tensor)
    return tree


def _real(tree: Any) -> Any:
    return private.substitute(tree, Tensor, lambda t: ledger.value_of(t) if ledger.entry_of(t) else t)


def _read(func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with private.unobserved():
        return func(_real(tensor), *args, **kwargs)


def _read_array(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    array = _read(func, *args, **kwargs)
    array.setflags(write=False)  # It is a copy, so a write would be lost.
    return array


def _from_data(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([a, b])` reads its elements behind the dispatcher."""
    return func(*(_real(each) if isinstance(each, list | tuple) else each for each in args), **kwargs)


def _new_tensor(func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return _from_data(func, tensor, *args, **kwargs | {"device": kwargs.get("device") or _CPU})


def _new(func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, Tensor) for each in args):
        return func(tensor, *args, **kwargs)
    with private.unobserved():
        like = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return func(like, *args, **kwargs)


def _index(func: Any, tensor: Tensor, index: Any, /, *value: Any) -> Any:
    """A list in an index would become a meta tensor with no values."""

    def as_tensor(part: Any) -> Any:
        if not isinstance(part, list | tuple | range) and not hasattr(part, "__array_interface__"):
            return part
        indices = torch.tensor(_real(part), device=_CPU)
        return indices if indices.dtype in (torch.bool, torch.uint8) else indices.long()

    # Torch takes a short list that holds slices or sequences for a tuple.
    nested = slice | list | tuple | Tensor | type(None) | type(...)
    if isinstance(index, list) and len(index) < 32 and any(isinstance(part, nested) for part in index):
        index = tuple(index)
    return func(
        tensor, tuple(map(as_tensor, index)) if isinstance(index, tuple) else as_tensor(index), *value
    )


def _to(func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A move to the CPU returns the tensor itself, as it would there."""

    def stay(value: Any) -> Any:
        return (
            "meta" if isinstance(value, str | torch.device) and torch.device(value).type == "cpu" else value
        )

    if not ledger.entry_of(tensor):
        return func(tensor, *args, **kwargs)
    return func(tensor, *map(stay, args), **{name: stay(value) for name, value in kwargs.items()})


def _cpu(func: Any, tensor: Tensor, /, **kwargs: Any) -> Any:
    return tensor.to("meta", **kwargs)


def _set_data(func: Any, tensor: Tensor, value: Tensor) -> None:
    """Torch refuses `.data =` between a real tensor and a meta one."""
    if not private.is_meta(tensor):
        value = _real(value)
    elif not private.is_meta(value):
        value = ledger.constant(value)
    func(tensor, value)


_ANSWERS: dict[Any, Any] = {
    private.GET_IS_META: False,
    Tensor.is_cpu.__get__: True,  # type: ignore[attr-defined]
    Tensor.device.__get__: _CPU,
}
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.tolist, Tensor.__format__), _read),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _read_array),
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_data),
    **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), _index),
    Tensor.new_tensor: _new_tensor,
    Tensor.new: _new,
    Tensor.to: _to,
    Tensor.cpu: _cpu,
    private.SET_DATA: _set_data,
}
