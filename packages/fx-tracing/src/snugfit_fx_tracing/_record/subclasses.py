"""Traces through tensor subclasses, by running their own code as eager would.

One that only carries metadata is an ordinary tensor below its `__torch_function__`. One that wraps other
tensors becomes the operators that its `__torch_dispatch__` calls on them.
"""

import re
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import dispatches_itself, is_traceable
from snugfit.internal.effects import written_arguments
from snugfit.internal.operators import freeze, instances
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.functions import filled, with_holes
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.tensors import not_fitted

_WRITES = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|pow))__")
_IS_DIFFERENTIATED: ContextVar[bool] = ContextVar("is_differentiated", default=False)


def why_not_traced(recorder: Recorder, subclasses: Sequence[torch.Tensor]) -> str | None:
    for each in subclasses:
        learns_inside = dispatches_itself(type(each)) and _requires_grad(each)
        with private.without_torch_function():
            is_strided = each.layout is torch.strided
        if recorder.runs_as_it_goes or learns_inside or not (is_strided and is_traceable(type(each))):
            return not_fitted(each)
    return None


def _requires_grad(tensor: torch.Tensor) -> bool:
    with private.without_torch_function():
        return tensor.requires_grad and torch.is_grad_enabled()


def by_torch_function(
    mode: AbstractContextManager[Any], func: Any, classes: Sequence[Any], args: Any, kwargs: Any
) -> Any:
    """`mode` stays on, to see the calls that the subclass makes."""
    with mode:
        for cls in classes:
            if (result := cls.__torch_function__(func, tuple(classes), args, kwargs)) is not NotImplemented:
                return result
    raise TypeError(
        f"no implementation of {func} is found for {', '.join(each.__name__ for each in classes)}"
    )


def needs_own_gradient(args: Any, kwargs: Any) -> bool:
    """Autograd differentiates the call that a wrapper is given, and not what that makes of it, which may
    round. A wrapper of integers is only ever an index."""
    tensors = list(instances((args, kwargs), torch.Tensor))
    if _IS_DIFFERENTIATED.get() or not any(map(_requires_grad, tensors)):
        return False
    with private.without_torch_function():
        return any(private.is_wrapper(x) and (x.is_floating_point() or x.is_complex()) for x in tensors)


def with_own_gradient(
    recorder: Recorder, mode: AbstractContextManager[Any], func: Any, args: Any, kwargs: Any
) -> Any:
    blanks, tensors = with_holes((tuple(args), kwargs), lambda _: False)
    if _WRITES.fullmatch(getattr(func, "__name__", "")) or "out" in kwargs or kwargs.get("inplace"):
        return recorder.interrupt(not_fitted(next(filter(private.is_wrapper, tensors))), func, args, kwargs)
    with mode:
        return Differentiated.apply(func, _Blanks(blanks, freeze(blanks)), *tensors)


@dataclass(frozen=True)
class _Blanks:
    """A call's arguments. A `Function` would take each `...` in them for one of its own tensors."""

    arguments: Any = field(compare=False)
    key: Hashable


class Differentiated(torch.autograd.Function):
    """A call whose gradient is autograd's own. A plan drops what its backward makes again and never reads."""

    @staticmethod
    def forward(ctx: Any, function: Any, blanks: Any, *tensors: torch.Tensor) -> Any:
        ctx.function, ctx.blanks, ctx.autocast = function, blanks, _autocast(tensors[0].device.type)
        ctx.save_for_backward(*tensors)
        return _call(function, blanks, tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        wanted, token = ctx.needs_input_grad[2:], _IS_DIFFERENTIATED.set(True)
        tensors = [
            x.detach().requires_grad_() if flag else x
            for x, flag in zip(ctx.saved_tensors, wanted, strict=True)
        ]
        try:
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                results = instances(_call(ctx.function, ctx.blanks, tensors), torch.Tensor)
            pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
            roots, given = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(roots, [*compress(tensors, wanted)], given, allow_unused=True))
        finally:
            _IS_DIFFERENTIATED.reset(token)
        return None, None, *(next(found) if flag else None for flag in wanted)


def _call(function: Any, blanks: Any, tensors: Sequence[torch.Tensor]) -> Any:
    args, kwargs = filled(blanks.arguments, tensors)
    with private.without_subclasses():
        return function(*args, **kwargs)


def _autocast(device: str) -> tuple[str, torch.dtype, bool]:
    return device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)


def unwrapped(recorder: Recorder, op: Any, classes: Sequence[Any], args: Any, kwargs: Any) -> Any:
    """An operator on a wrapper."""
    wrapper = next(filter(private.is_wrapper, instances((args, kwargs), torch.Tensor)))
    written = instances(written_arguments(op, args, kwargs), torch.Tensor)
    if needs_own_gradient(args, kwargs) or any(map(private.is_wrapper, written)):
        return recorder.interrupt(not_fitted(wrapper), op, args, kwargs)
    try:
        return recorder.mode.by_subclass(op, classes, args, kwargs)
    except SnugfitError:
        raise
    except Exception:  # It may need real data. If it fails on that too, the caller gets its error.
        return recorder.interrupt(not_fitted(wrapper), op, args, kwargs)
