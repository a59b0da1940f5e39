"""What a kernel computes for one tile: a graph of loads, formulas, sums along a row, and products."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from snugfit_autochunk._generate.indices import Coordinate, Lookup, Range

TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
}
WIDE = torch.float32


def cast_to(dtype: torch.dtype) -> str:
    return f"tl.cast({{}}, {TYPES[dtype]})"


@dataclass(frozen=True, eq=False)
class Value:
    dtype: torch.dtype
    args: Sequence[Value]

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return Formula(dtype, [self], "{} != 0")
        source = self if WIDE in (dtype, self.dtype) else self.to(WIDE)
        return Formula(dtype, [source], cast_to(dtype))


@dataclass(frozen=True, eq=False)
class Formula(Value):
    text: str
    """Triton, with a field for each argument."""
    instructions: int = 1


@dataclass(frozen=True, eq=False)
class Rounded(Formula):
    """The rounding of an operator's result, which the model did not ask for by a cast."""


@dataclass(frozen=True, eq=False)
class Number(Value):
    """An argument of the kernel, so that another number needs no other kernel."""

    number: float


@dataclass(frozen=True, eq=False)
class Position(Value):
    coordinate: Coordinate


@dataclass(frozen=True, eq=False)
class Load(Value):
    """Its argument, if it has one, says where the element exists."""

    tensor: int
    coordinate: Coordinate


@dataclass(frozen=True, eq=False)
class Across(Value):
    """A reduction along each row."""

    kind: str
    columns: Range


@dataclass(frozen=True, eq=False)
class TileProduct(Value):
    """Of a tile whose columns are `depth`, and a matrix."""

    depth: Range
    columns: Range


def operands(value: Value) -> list[Value]:
    return [*value.args, *(lookups(value.coordinate) if isinstance(value, Load | Position) else ())]


def lookups(coordinate: Coordinate) -> list[Value]:
    return [leaf.value for leaf in coordinate.steps() if isinstance(leaf, Lookup)]


def reached(roots: Iterable[Value]) -> list[Value]:
    """Each once, after those that it is made of."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for each in operands(value):
                visit(each)
            found[value] = None

    for root in roots:
        visit(root)
    return list(found)
