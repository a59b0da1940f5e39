"""Tensors that are never stored: each says how its element at an index is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from snugfit_autochunk._generate.indices import ZERO, Index, NotFusibleError, Range
from snugfit_autochunk._generate.values import WIDE, Formula, Number, Value

Mask = Value | None
"""Where the index is within the tensor, if not everywhere, as in one part of a `cat`."""


class Space:
    """The ranges of one kernel that works along rows."""

    def __init__(self) -> None:
        self.rows: Range | None = None
        self.has_products = False
        self.columns: dict[tuple[int, bool], Range] = {}
        """By their width, and by whether a loop takes them in blocks."""
        self.upright: dict[Range, Range] = {}
        """For a range of columns: the same numbers down the rows of a product's matrix."""
        self.fixed: list[int] = []
        """The sizes that the kernel's source depends on."""

    def whole(self, width: int) -> Range:
        return self.columns.setdefault((width, False), Range(width))

    def in_blocks(self, width: int) -> Range:
        return self.columns.setdefault((width, True), Range(width))

    def is_looped(self, columns: Range) -> bool:
        return self.columns.get((columns.size, True)) is columns

    def check_rows(self, index: Index, mask: Mask) -> None:
        """That a program has all of each row at this index of the leading dimensions."""
        if mask is not None or self.rows is None or any(each.roots() - {self.rows} for each in index):
            raise NotFusibleError


@dataclass(frozen=True, eq=False)
class Reduced:
    """A reduction that several programs share. Its results exist only once the kernel has ended."""

    kind: str
    source: Lazy
    dims: tuple[int, ...]
    shape: tuple[int, ...]
    correction: float = 0


@dataclass(frozen=True, eq=False)
class Lazy:
    """Its arithmetic broadcasts, and is in float32."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[Index, Mask], Value]
    order: tuple[int, ...]
    """Its dimensions, as they were before any permutation. Results that are stored so share their values."""
    rows: int = 0
    """If it needs whole rows of something, as after a norm or a product: how many there are."""
    is_whole: bool = False
    """A block of its columns takes as much work as all of them."""
    reduced: tuple[Reduced, int] | None = None
    """If it is a result of one: which."""
    _made: dict[tuple[Index, Mask], Value] = field(default_factory=dict, init=False)

    def at(self, index: Index, mask: Mask = None) -> Value:
        if (index, mask) not in self._made:
            self._made[index, mask] = self.make(index, mask)
        return self._made[index, mask]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def seen_as(
        self, shape: Sequence[int], source: Callable[[Index], Index], order: Sequence[int] | None = None
    ) -> Lazy:
        """A view, given the index in this tensor of each of its elements."""

        def make(index: Index, mask: Mask) -> Value:
            return self.at(source(index), mask)

        order = self.order if order is None else order
        return replace(self, shape=tuple(shape), make=make, order=tuple(order), reduced=None)

    def broadcast(self, shape: tuple[int, ...]) -> Lazy:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)

        def source(index: Index) -> Index:
            pairs = zip(self.shape, index[added:], strict=True)
            return tuple(ZERO if size == 1 else each for size, each in pairs)

        return self.seen_as(shape, source, [*range(added), *(added + dim for dim in self.order)])

    def to(self, dtype: torch.dtype) -> Lazy:
        if dtype == self.dtype:
            return self
        return replace(
            self, dtype=dtype, make=lambda index, mask: self.at(index, mask).to(dtype), reduced=None
        )

    def __add__(self, other: Lazy | float) -> Lazy:
        return formula("{} + {}", self, other)

    def __sub__(self, other: Lazy | float) -> Lazy:
        return formula("{} - {}", self, other)

    def __mul__(self, other: Lazy | float) -> Lazy:
        return formula("{} * {}", self, other)


def as_lazy(operand: Lazy | float) -> Lazy:
    if isinstance(operand, Lazy):
        return operand
    if not isinstance(operand, int | float):
        raise NotFusibleError
    number = Number(WIDE, (), operand * 1.0)
    return Lazy((), WIDE, lambda index, mask: number, ())


def combined(make: Callable[..., Value], dtype: torch.dtype, operands: Sequence[Lazy]) -> Lazy:
    """Element by element."""
    ndim = max(len(each.shape) for each in operands)
    shape = tuple(map(max, zip(*((1,) * (ndim - len(x.shape)) + x.shape for x in operands), strict=True)))
    spread = [each.broadcast(shape) for each in operands]
    leader = max(range(len(operands)), key=lambda at: (operands[at].rows, operands[at].numel))
    return Lazy(
        shape,
        dtype,
        lambda index, mask: make(*(each.at(index, mask) for each in spread)),
        spread[leader].order,
        operands[leader].rows,
        any(each.is_whole for each in operands),
    )


def formula(text: str, *operands: Any, dtype: torch.dtype = WIDE, instructions: int = 1) -> Lazy:
    """Of operands in float32."""
    wide = [as_lazy(each).to(WIDE) for each in operands]
    return combined(lambda *args: Formula(dtype, args, text, instructions), dtype, wide)


def choice(condition: Lazy, chosen: Lazy | float, other: Lazy | float) -> Lazy:
    operands = [condition.to(torch.bool), as_lazy(chosen).to(WIDE), as_lazy(other).to(WIDE)]
    return combined(lambda *args: Formula(WIDE, args, "tl.where({}, {}, {})"), WIDE, operands)
