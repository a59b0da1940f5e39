"""What an object that the model made refers to."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from snugfit.internal.calls import objects
from snugfit.internal.sizes import TORCH_NUMBERS, Size, followed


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
