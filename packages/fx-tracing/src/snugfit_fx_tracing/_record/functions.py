"""The user's Python that a graph runs: a call of a custom autograd `Function`, and what it refers to."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from snugfit.internal.calls import objects
from snugfit.internal.operators import instances, substitute
from snugfit.internal.sizes import TORCH_NUMBERS, Size, followed, resolved, to_torch


def refers_to_the_call(value: Any, name_of: Callable[[object], str | None], collects: bool) -> bool:
    """Whether `value` holds a tensor that is not the model's, so that another call would make another.

    For what `collects`, as a hook may, a new list, dict or set counts too.
    """
    kinds = (torch.Tensor, list, dict, set, deque) if collects else torch.Tensor
    found = objects.reachable(value, lambda each: _parts(each) if name_of(each) is None else ())
    return any(isinstance(each, kinds) and name_of(each) is None for each in found)


def hides_a_symbol(value: Any, existing: Callable[[object], object]) -> bool:
    """Whether `value`, which later calls will use as it is, holds a size of this trace."""
    if not followed():
        return False

    def parts(each: Any) -> Sequence[Any]:
        if existing(each) is not None or isinstance(each, (Size, *TORCH_NUMBERS)):
            return ()
        return numbers_in(each) or _parts(each)

    return any(isinstance(each, TORCH_NUMBERS) for each in objects.reachable(value, parts))


def numbers_in(value: Any) -> Sequence[Any]:
    """Of the containers that count as plain values."""
    if type(value) is slice:
        return value.start, value.stop, value.step
    return value if type(value) is torch.Size else ()


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, CellType):
        with suppress(ValueError):
            return [value.cell_contents]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, type | ModuleType) or not objects.base_of(type(value)):
        return ()
    return objects.read(value).values


@dataclass(frozen=True)
class Application:
    """A call of `cls.apply`, with `...` where its tensors go."""

    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wanted: tuple[bool, ...]
    """For each argument: whether it needs a gradient."""
    autocast: dict[str, torch.dtype]

    @property
    def slots(self) -> list[int | None]:
        """For each tensor: its place among the arguments; None inside a list, where it gets no gradient."""
        return [
            at if arg is ... else None for at, arg in enumerate(self.args) for _ in instances(arg, type(...))
        ]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self._forward(self.cls.apply, tensors)

    def _forward(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        supply = iter(tensors)
        with ExitStack() as modes:
            for device, dtype in self.autocast.items():
                modes.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            args, kwargs = to_torch(resolved((self.args, self.kwargs)))
            return function(*substitute(args, type(...), lambda _: next(supply)), **kwargs)

    def both_passes(self, *tensors: torch.Tensor) -> Any:
        context = _Context(self.wanted)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.cls.setup_context is torch.autograd.Function.setup_context:
                return self.cls.forward(context, *args, **kwargs)
            result = self.cls.forward(*args, **kwargs)
            self.cls.setup_context(context, args, result)
            return result

        with torch.no_grad():
            result = self._forward(forward, tensors)
            items = result if isinstance(result, tuple) else (result,)
            cotangents = [
                torch.empty_like(each) if isinstance(each, torch.Tensor) else None for each in items
            ]
            return result, cotangents, self.cls.backward(context, *cotangents)


class _Context:
    """Stands in for the one that autograd makes."""

    def __init__(self, wanted: tuple[bool, ...]) -> None:
        self.needs_input_grad = wanted
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def _ignore(self, *values: Any) -> None:
        pass

    save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = _ignore
