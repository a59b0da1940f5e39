"""Stand-ins for what a traced step must not touch: the trainer, and the results of calls that wait.

The trainer and the metrics change at every step, so a trace that held them would serve only once. A step
gets a `Later` instead. Logging one needs no value. Any other use asks its source for the value.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Source(Protocol):
    @property
    def is_in_step(self) -> bool: ...

    def value(self) -> Any:
        """The real thing, even if that takes a gap."""

    def derive(self, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`operation(value, *args, **kwargs)`, or another `Later` for it."""


class Later:
    __slots__ = ("_later_source",)
    _later_source: Source

    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "_later_source", source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` in the step. The tracer, which asks too, must see what it really has."""
        is_tracer = sys._getframe(1).f_globals.get("__name__", "").startswith(("snugfit.", "snugfit_"))
        return type(self._later_source.value()) if self._later_source.is_in_step and not is_tracer else Later

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_later_source":
            raise AttributeError(name)
        return self._later_source.derive(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._later_source.value(), name, filled(value))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._later_source.derive(operator.call, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._later_source.derive(operator.getitem, key)

    def __bool__(self) -> bool:
        return bool(filled(self._later_source.derive(bool)))

    def __len__(self) -> int:
        return int(filled(self._later_source.derive(len)))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*filled(args), **filled(kwargs or {}))


def _needing_value(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda later, /, *args: operation(filled(later), *filled(args))


def _arithmetic(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda later, other: later._later_source.derive(operation, other)


def _swapped(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: operation(other, value)


ARITHMETIC: list[Callable[..., Any]] = []
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    ARITHMETIC += [_operation := getattr(operator, f"__{_name}__"), _swapped(_operation)]
    setattr(Later, f"__{_name}__", _arithmetic(ARITHMETIC[-2]))
    setattr(Later, f"__r{_name}__", _arithmetic(ARITHMETIC[-1]))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "index", "contains", "setitem", "delitem"):
    setattr(Later, f"__{_name}__", _needing_value(getattr(operator, _name)))
for _operation in (float, int, str, repr, format, hash, iter, reversed, round):
    setattr(Later, f"__{_operation.__name__}__", _needing_value(_operation))
Later.__fspath__ = _needing_value(str)  # type: ignore[attr-defined]
Later.__array__ = lambda later, *args, **kwargs: torch.as_tensor(filled(later)).__array__(*args)  # type: ignore[attr-defined]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the leaves of dicts, lists and tuples. A container with no new leaf stays the same object."""
    kind = type(value)  # `isinstance` would ask a `Later` for its value.
    if not issubclass(kind, dict | list | tuple) or kind is torch.Size:
        return function(value)
    old = list(value.values() if issubclass(kind, dict) else value)
    new = [mapped(function, each) for each in old]
    if all(map(operator.is_, old, new)):
        return value
    if issubclass(kind, dict):
        return dict(zip(value, new, strict=True))
    return kind(*new) if hasattr(kind, "_fields") else kind(new)


def filled(value: Any) -> Any:
    return mapped(lambda each: each._later_source.value() if type(each) is Later else each, value)


def with_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return mapped(lambda each: function(each) if issubclass(type(each), torch.Tensor) else each, value)


def copied(value: Any) -> Any:
    """As it is now: a step may write into a tensor or a dict after it has logged it."""
    if type(value) is dict:
        return {key: copied(each) for key, each in value.items()}
    return tuple(map(copied, value)) if type(value) is tuple else with_tensors(torch.Tensor.clone, value)
