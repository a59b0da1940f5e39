"""Indices as sums of a kernel's ranges, so that a view only changes where its source is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class NotFusibleError(Exception):
    """These operators, at these sizes, make no single kernel."""


class Range:
    """The numbers below `size`. A reshape may split it, and it is then `outer * inner.size + inner`."""

    def __init__(self, size: int, root: Range | None = None) -> None:
        self.size, self.root = size, root or self
        self.parts: tuple[Range, Range] | None = None

    def leaves(self) -> list[Range]:
        """From the outermost."""
        if self.parts is None:
            return [self] * (self.size > 1)
        return [leaf for part in self.parts for leaf in part.leaves()]

    def split(self, inner: int) -> tuple[Range, Range]:
        self.parts = Range(self.size // inner, self.root), Range(inner, self.root)
        return self.parts


class Lookup(Range):
    """Its number is read from a tensor."""

    def __init__(self, size: int, value: Any) -> None:
        super().__init__(size)
        self.value = value

    def leaves(self) -> list[Range]:
        return [self]

    def split(self, inner: int) -> tuple[Range, Range]:
        raise NotFusibleError


def size_of(ranges: Iterable[Range]) -> int:
    return math.prod(each.size for each in ranges)


class Coordinate(NamedTuple):
    """`offset`, plus each range times its step."""

    terms: tuple[tuple[Range, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, whole: Range) -> Coordinate:
        return cls(((whole, 1),))

    def shifted(self, offset: int) -> Coordinate:
        return Coordinate(self.terms, self.offset + offset)

    def steps(self) -> dict[Range, int]:
        """By the ranges that are not split."""
        found: dict[Range, int] = {}
        for whole, step in self.terms:
            for leaf in reversed(whole.leaves()):
                found[leaf] = found.get(leaf, 0) + step
                step *= leaf.size
        return {leaf: step for leaf, step in found.items() if step}

    def roots(self) -> set[Range]:
        return {leaf.root for leaf in self.steps()}

    def divided(self, size: int) -> tuple[Coordinate, Coordinate]:
        """The quotient and the remainder."""
        if size == 1:
            return self, ZERO
        terms = list(_split_at(self.steps(), size))
        inner = tuple((leaf, step) for leaf, step in terms if step % size)
        if self.offset % size + sum((leaf.size - 1) * step for leaf, step in inner) >= size:
            raise NotFusibleError  # The remainder would carry.
        outer = tuple((leaf, step // size) for leaf, step in terms if not step % size)
        return Coordinate(outer, self.offset // size), Coordinate(inner, self.offset % size)


ZERO = Coordinate()
Index = tuple[Coordinate, ...]


def _split_at(steps: dict[Range, int], size: int) -> Iterator[tuple[Range, int]]:
    for leaf, step in steps.items():
        if step < size < step * leaf.size and not size % step and not leaf.size % (size // step):
            yield from zip(leaf.split(size // step), (size, step), strict=True)
        else:
            yield leaf, step


def address(index: Sequence[Coordinate], strides: Sequence[int]) -> Coordinate:
    pairs = list(zip(index, strides, strict=True))
    terms = tuple((leaf, step * stride) for each, stride in pairs for leaf, step in each.terms)
    return Coordinate(terms, sum(each.offset * stride for each, stride in pairs))


def unravelled(flat: Coordinate, shape: Sequence[int]) -> Index:
    index = [ZERO] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    for dim in reversed(dims[1:]):
        flat, index[dim] = flat.divided(shape[dim])
    for dim in dims[:1]:
        index[dim] = flat
    return tuple(index)


def reshaped(index: Index, shape: Sequence[int], source: Sequence[int]) -> Index:
    """The same element's index in `source`. Each run of dimensions that both shapes cover is done alone."""
    found: Index = ()
    pending, run, coordinates, strides, span = list(source), list[int](), [], [], 1
    for size, coordinate in zip(reversed(shape), reversed(index), strict=True):
        if size == 1:
            continue
        coordinates.append(coordinate)
        strides.append(span)
        span *= size
        while math.prod(run) < span:
            run.insert(0, pending.pop())
        if math.prod(run) == span:
            found = unravelled(address(coordinates, strides), run) + found
            run, coordinates, strides, span = [], [], [], 1
    return (ZERO,) * len(pending) + found
