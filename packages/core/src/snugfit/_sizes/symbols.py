"""A size that stands for many values, and the scope that says which it has.

A `Size` passes for an `int`, so tracing, rewriting, differentiating and emitting need no second form for
symbols. Each comparison is answered for the values at hand, and noted as a condition. What needs the plain
number, as `range` does, pins it. So what is built is right for all values that meet the conditions.

Prices and searches only choose among right answers. They work `in_numbers`, and note nothing.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from snugfit._operators.values import OpCall, TensorMetadata, substitute
from snugfit._python.objects import Sealed
from snugfit._sizes.conditions import Conditions, Values, evaluated

T = TypeVar("T")
TORCH_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Scope(NamedTuple):
    values: Values
    symbols: Symbols | None
    """None where sizes are only read as numbers."""


_SCOPE: ContextVar[_Scope | None] = ContextVar("sizes", default=None)


class Size(Sealed):
    """An expression of symbols. Equal ones are one object, so a dictionary finds it with no condition."""

    def __init__(self, owner: Symbols, number: Any) -> None:
        self._owner, self._number = owner, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. As a real subclass of `int`, C code would read its value unseen."""
        return int if isinstance(self._number, torch.SymInt) else float

    def __repr__(self) -> str:
        """Python that computes it."""
        return self._owner.source_of(self)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __hash__ = object.__hash__


def _delegate(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: Size, *others: Any) -> Any:
        if not all(isinstance(each, int | float) for each in others):
            return NotImplemented
        return self._owner.apply(function, *((*others, self) if reflected else (self, *others)))

    setattr(Size, f"__{name}__", method)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    _delegate(_name, getattr(operator, _name))
    _delegate(f"r{_name}", getattr(operator, _name), reflected=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"):
    _delegate(_name, getattr(operator, _name))
for _function in (bool, int, float, round, math.floor, math.ceil, math.trunc, operator.index):
    _delegate(_function.__name__, _function)


class Symbols(Sealed):
    """Some symbols with their values at hand, and the conditions that have been put on them."""

    def __init__(self) -> None:
        from snugfit._sizes import _torch_private as private

        self.torch, self.environment = private, private.Environment(self._pin, self._condition)
        self.pins: dict[str, str] = {}
        """For each symbol that can have only one value: what `locate` said when that came about."""
        self.locate: Callable[[], str] = str
        self.on_condition: Callable[[str], object] = str
        self.bounds: dict[str, int] = {}
        """The most that each count can be."""
        self.values: dict[str, Any] = {}
        self.named: dict[str, Any] = {}
        self._assumed: list[str] = []
        self._sizes: dict[Any, Size] = {}
        self._sources: dict[Size, str] = {}
        self.memo: dict[Hashable, Any] = {}
        """Work that has been done with these symbols, and so has noted its conditions."""

    def _pin(self, name: str) -> None:
        self.pins.setdefault(name, self.locate())

    def _condition(self, source: str) -> None:
        self.on_condition(source)

    def new(self, name: str, value: int, least: int = 2) -> Any:
        if isinstance(value, float):
            return self._added(name, value, self.environment.new(name, value, None, is_late=False))
        self.assume(f"{name} >= {least}")
        return self._added(name, value, self.environment.new(name, value, least, name in self.bounds))

    def new_count(self, name: str, value: int, bound: int) -> Any:
        """A late symbol. A count of 0 or 1 makes another graph, so such a one is guessed to stay so."""
        self.bounds[name] = bound
        if value < 2:
            self.assume(f"{name} == {value}")
        return self.new(name, value) if value > 1 else self._added(name, value, value)

    def new_reading(self, name: str, value: float) -> Any:
        return self._added(name, value, self.environment.new(name, value, None, is_late=True))

    def _added(self, name: str, value: float, number: Any) -> Any:
        self.values[name], self.named[name] = value, self.from_torch(number)
        return self.named[name]

    def assume(self, condition: str) -> None:
        self._assumed.append(condition)

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Only inside it can a `Size` be computed with."""
        try:
            with _InScope(_Scope(self.values, self)):
                yield
        finally:
            self.locate = self.on_condition = str
            self._sources.clear()  # They may have become simpler.

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if followed() is not self:
            raise RuntimeError(f"A size is a symbol where its value is needed: {operands}.")
        key = function, *(id(each) if type(each) is Size else repr(each) for each in operands)
        if key not in self.memo:
            with self.torch.without_torch_function():
                self.memo[key] = self.from_torch(function(*to_torch(operands)))
        return self.memo[key]

    def from_torch(self, number: Any) -> Any:
        if isinstance(number, torch.SymBool):
            return bool(number)
        if not isinstance(number, TORCH_NUMBERS):
            return number
        expression = self.torch.expression_of(number)
        if expression.is_number:
            return int(expression) if isinstance(number, torch.SymInt) else float(expression)
        return self._sizes.setdefault((expression, type(number)), Size(self, number))

    def source_of(self, size: Size) -> str:
        if (source := self._sources.get(size)) is None:
            expression = self.torch.expression_of(size._number, simplified=True)
            source = self._sources[size] = self.environment.source_of(expression)
        return source

    def adopted(self, value: T) -> T:
        """`value` with the sizes of other symbols that have the same names, made sizes of these."""
        return map_sizes(value, lambda size: self._parsed(repr(size)))

    def _parsed(self, source: str) -> Any:
        if source not in self.memo:
            names = {name: size._number for name, size in self.named.items()}
            self.memo[source] = self.from_torch(evaluated(source, names | _ON_SYMBOLS))
        return self.memo[source]

    def factors_of(self, size: Any) -> tuple[int, list[int]]:
        """A plain number, and the sizes that it is multiplied by."""
        if type(size) is not Size:
            return size, []
        if (key := ("factors", id(size))) not in self.memo:
            number, factors = self.torch.factors_of(self.torch.expression_of(size._number, simplified=True))
            self.memo[key] = number, [self._parsed(self.environment.source_of(each)) for each in factors]
        return self.memo[key]  # type: ignore[no-any-return]

    def conditions(self) -> Conditions:
        return Conditions.of((*self._assumed, *self.environment.conditions()))


_ON_SYMBOLS = {"max": torch.sym_max, "min": torch.sym_min}


class _InScope:
    """Not a generator: one that an interrupt cut off would put the outer scope back when it is collected."""

    def __init__(self, scope: _Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._outer = _SCOPE.get()
        _SCOPE.set(self._scope)

    def __exit__(self, *_: object) -> None:
        _SCOPE.set(self._outer)


def scope_restorer() -> Callable[[], object]:
    return partial(_SCOPE.set, _SCOPE.get())


def with_values(values: Values | None) -> AbstractContextManager[None]:
    """Inside it, a graph with symbols is analysed, or runs, at these sizes."""
    return _InScope(None if values is None else _Scope(values, None))


def only_numbers() -> AbstractContextManager[None]:
    return with_values(current_values()) if followed() else nullcontext()


def current_values() -> Values | None:
    return scope.values if (scope := _SCOPE.get()) else None


def followed() -> Symbols | None:
    return scope.symbols if (scope := _SCOPE.get()) else None


def map_sizes(value: T, function: Callable[[Any], Any], kinds: tuple[type, ...] = (Size,)) -> T:
    """Of operator arguments, tensors' metadata or a whole call."""

    def mapped(each: Any) -> Any:
        if type(each) is TensorMetadata:
            shape, stride = substitute(each[:2], kinds, function)
            return each._replace(shape=shape, stride=stride)
        if type(each) is OpCall:
            return OpCall(each.op, *map_sizes((each.args, each.kwargs), function, kinds))
        return function(each)

    return substitute(value, (*kinds, TensorMetadata, OpCall), mapped)  # type: ignore[no-any-return]


def sizes_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_sizes(value, found.append)
    return found


def in_numbers(value: T) -> T:
    """`value` with each size as it is now. This notes no condition."""
    if (scope := _SCOPE.get()) is None:
        return value
    return map_sizes(value, lambda size: evaluated(repr(size), scope.values))


def resolved(value: T) -> T:
    """`value` with its symbols while those are followed, and otherwise in numbers."""
    return value if followed() else in_numbers(value)


def symbolic_kernels() -> AbstractContextManager[None]:
    """Inside it, operators on the meta device take the symbols that are followed."""
    return symbols.torch.symbolic_kernels() if (symbols := followed()) else nullcontext()


def to_torch(value: T) -> T:
    return map_sizes(value, operator.attrgetter("_number")) if followed() else value


def from_torch(value: T) -> T:
    return map_sizes(value, symbols.from_torch, TORCH_NUMBERS) if (symbols := followed()) else value
