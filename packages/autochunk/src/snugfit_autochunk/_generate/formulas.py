"""Runs a function of some numbers once, and notes its arithmetic, so that other numbers need only that.

Each comparison is answered for the numbers at hand and becomes a condition, and whatever needs a plain number
pins it. Core's symbols do the same for a whole graph, but they simplify with SymPy, which would take far
longer than the work that this saves.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from snugfit.internal.sizes import map_sizes

T = TypeVar("T")
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class _Notes:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.constants: dict[str, Any] = {}
        self.numbers: dict[str, _Number] = {}

    def name_of(self, operand: Any) -> str:
        if type(operand) is _Number:
            return operand.name
        if type(operand) is int:
            return f"({operand})"
        self.constants[name := f"constant_{len(self.constants)}"] = operand
        return name

    def computed(self, text: str, value: Any) -> "_Number":
        if text not in self.numbers:
            self.numbers[text] = _Number(self, f"number_{len(self.numbers)}", value)
            self.lines[f"{self.numbers[text].name} = {text}"] = None
        return self.numbers[text]

    def pinned(self, text: str, value: Any) -> Any:
        self.lines[f"if ({text}) != {self.name_of(value)}: return None"] = None
        return value


class _Number:
    """It is no subclass of `int`, as C code would then read its value unseen."""

    def __init__(self, notes: _Notes, name: str, value: Any) -> None:
        self.notes, self.name, self.value = notes, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __hash__(self) -> int:
        """A dictionary that finds it has compared it. One that misses it is only the longer for that."""
        return hash(self.value)

    def __bool__(self: Any) -> Any:
        return self != 0

    def __neg__(self: Any) -> Any:
        return self * -1

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return self.notes.pinned(f"{self.name}.bit_length()", self.value.bit_length())


def _define_operator(name: str, sign: str, is_reflected: bool = False) -> None:
    function, note = getattr(operator, name), _Notes.computed if name in _ARITHMETIC else _Notes.pinned

    def method(self: _Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        value = function(*(each.value if type(each) is _Number else each for each in operands))
        return note(self.notes, f" {sign} ".join(map(self.notes.name_of, operands)), value)

    setattr(_Number, f"__{'r' * is_reflected}{name}__", method)


def _define_pinning(function: Callable[..., Any]) -> None:
    def method(self: _Number, *options: Any) -> Any:
        return function(self.notes.pinned(self.name, self.value), *options)

    setattr(_Number, f"__{function.__name__}__", method)


for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    _define_operator(_name, _sign)
for _name, _sign in _ARITHMETIC.items():
    _define_operator(_name, _sign, is_reflected=True)
for _function in (int, float, repr, format, abs, operator.index):
    _define_pinning(_function)


class Formulas(Generic[T]):
    """Of the numbers in what `function` returns, which is plain data."""

    def __init__(self, function: Callable[[list[Any]], T], numbers: Sequence[float]) -> None:
        """`function` gets stand-ins for `numbers`, and equal ones must stay equal."""
        notes, firsts, given = _Notes(), dict[str, _Number](), []
        for at, value in enumerate(numbers):
            given.append(first := firsts.setdefault(repr(value), _Number(notes, f"given[{at}]", value)))
            notes.pinned(f"type(given[{at}]), given[{at}] == {first.name}", (type(value), True))
        self._result = function(given)
        wanted: list[_Number] = []
        map_sizes(self._result, wanted.append, (_Number,))
        lines = ["def formulas(given):", *notes.lines, f"return [{', '.join(x.name for x in wanted)}]"]
        exec("\n    ".join(lines), notes.constants)
        self._formulas = notes.constants["formulas"]
        self.first: T = self._filled([each.value for each in wanted])
        """The result for `numbers` themselves."""

    def _filled(self, values: Sequence[float]) -> T:
        remaining = iter(values)
        return map_sizes(self._result, lambda _: next(remaining), (_Number,))

    def at(self, numbers: Sequence[float]) -> T | None:
        """None if the function might take another path."""
        values = self._formulas(numbers)
        return None if values is None else self._filled(values)
