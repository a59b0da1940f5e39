"""Decides what one program of a kernel covers: a tile of rows and columns, each a run of its ranges.

The columns follow the memory of the largest tensor. The rows follow that of the largest one that lies
otherwise, so that a transposition reads and writes whole lines of the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from snugfit.internal.devices import Card
from snugfit_autochunk._generate.indices import Coordinate, Lookup, NotFusibleError, Range, size_of
from snugfit_autochunk._generate.lazy import Space
from snugfit_autochunk._generate.lowering import Lowered, Sink
from snugfit_autochunk._generate.ops.products import WIDEST_TILE
from snugfit_autochunk._generate.values import Load, Position, reached

Steps = dict[Range, int]

_TILE, _REDUCED_TILE, _ROW_TILE, _TRANSPOSED_SIDE, _WIDEST_BLOCK = 2048, 4096, 4096, 64, 256
# Of five shapes on an H200, this was fastest for 24 of 33 kernels. Several such programs share a
# multiprocessor, so one loads while another computes. With twice the rows and warps, most took 10 to 40%
# longer.
_PRODUCT_ROWS, _PRODUCT_WARPS, _PRODUCT_BLOCK, _PRODUCT_STAGES = 64, 4, 32, 3
_ELEMENTS_A_WARP = _WIDEST_COMPUTED = 1024
_LEAST_PRODUCT_SIDE = 16  # of `tl.dot`
# A reduction has this many programs for each multiprocessor, and each leaves a partial result.
_PROGRAMS_EACH = 8
# A tensor with less than this share of the largest one's bytes has no say.
_LIGHT = 8


@dataclass(frozen=True, eq=False)
class Line:
    """One side of a tile."""

    leaves: tuple[Range, ...]
    block: int
    role: Literal["rows", "grid", "whole", "loop"]
    """Programs divide the first two. Each has all of the others, at once or in a loop."""
    beside: Line | None = None
    """If it runs down a product's matrix: the line of columns that it meets."""

    @property
    def size(self) -> int:
        return size_of(self.leaves)

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block)

    def runs(self, steps: Steps) -> list[tuple[tuple[Range, ...], int]]:
        """Its leaves in runs that have one step each."""
        found: list[tuple[tuple[Range, ...], int]] = []
        for leaf in self.leaves:
            step = steps.get(leaf, 0)
            run = found.pop()[0] if found and found[-1][1] == step * leaf.size else ()
            found.append(((*run, leaf), step))
        return found


class Access(NamedTuple):
    tensor: int
    steps: Steps
    nbytes: int


@dataclass(frozen=True)
class Tiling:
    rows: Line
    grid: Line | None
    lines: dict[Range, Line]
    """By their leaves, and by the ranges of columns."""
    accesses: list[Access]
    warps: int
    stages: int = 1
    trips: int | None = None
    """How many tiles of rows a program takes, if it has a loop over them."""
    most_partials: int = 0
    """A bound on the partial results of a reduction, which also holds at all smaller sizes."""

    @property
    def parts(self) -> int:
        return -(-self.rows.blocks // (self.trips or 1))

    @property
    def programs(self) -> int:
        return self.parts * (self.grid.blocks if self.grid else 1)


def tiled(kernel: Lowered, card: Card) -> Tiling:
    """Raises `NotFusibleError`."""
    accesses = sorted(_accesses(kernel), key=lambda each: -each.nbytes)
    if kernel.flat is None:
        return _along_rows(kernel, accesses, card)
    leaves = kernel.flat.leaves()
    kept = {frozenset(sink.coordinate.steps()) for sink in kernel.sinks if sink.reduced}
    if len(kept) > 1:
        raise NotFusibleError
    if kept:
        return _reducing(kernel, accesses, leaves, kept.pop(), card)
    positions = [each.coordinate.steps() for each in kernel.values if isinstance(each, Position)]
    return _element_wise(accesses, leaves, positions)


def _accesses(kernel: Lowered) -> Iterable[Access]:
    stores: list[Sink | Load] = [sink for sink in kernel.sinks if not sink.reduced]
    for each in [*stores, *(value for value in kernel.values if isinstance(value, Load))]:
        count = size_of(_visited(each.coordinate))
        yield Access(each.tensor, each.coordinate.steps(), count * kernel.tensors[each.tensor].dtype.itemsize)


def _visited(coordinate: Coordinate) -> set[Range]:
    """The ranges over which it changes."""
    indices = reached(leaf.value for leaf in coordinate.steps() if isinstance(leaf, Lookup))
    coordinates = [coordinate, *(each.coordinate for each in indices if isinstance(each, Load))]
    return {leaf for each in coordinates for leaf in each.steps() if not isinstance(leaf, Lookup)}


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _in_memory_order(leaves: Iterable[Range], access: Access) -> list[Range]:
    return sorted(leaves, key=lambda leaf: -access.steps.get(leaf, math.inf))


def heavy(accesses: Sequence[Access]) -> list[Access]:
    """They are listed from the largest."""
    return [each for each in accesses if each.nbytes * _LIGHT >= accesses[0].nbytes]


def _transposed(accesses: Sequence[Access], rows: Sequence[Range]) -> Access | None:
    """The largest tensor whose neighbouring elements lie along one of these."""
    return next((each for each in heavy(accesses) if any(each.steps.get(leaf) == 1 for leaf in rows)), None)


def _merges(outer: Range, inner: Range, steps: Steps) -> bool:
    return steps.get(outer, 0) == steps.get(inner, 0) * inner.size


def _flat(rows: Line, grid: Line, accesses: list[Access], **options: int) -> Tiling:
    lines = {leaf: line for line in (rows, grid) for leaf in line.leaves}
    return Tiling(rows, grid, lines, accesses, max(rows.block * grid.block // _ELEMENTS_A_WARP, 4), **options)


def _element_wise(accesses: list[Access], leaves: list[Range], positions: list[Steps]) -> Tiling:
    leaves, count = _in_memory_order(leaves, accesses[0]), 1
    gathers = any(isinstance(leaf, Lookup) for each in accesses for leaf in each.steps)
    for inner, outer in pairwise(reversed(leaves)):
        is_narrow = size_of(leaves[-count:]) < _TRANSPOSED_SIDE and not gathers
        heeded = [each.steps for each in accesses[: 1 if is_narrow else None]]
        if not all(_merges(outer, inner, steps) for steps in (*heeded, *positions)):
            break
        count += 1
    rows, columns = leaves[:-count], leaves[-count:]
    width, other = _padded(size_of(columns)), _transposed(accesses, rows)
    block = min(width, _TRANSPOSED_SIDE if other else _WIDEST_BLOCK) if rows else _TILE
    height = (_TRANSPOSED_SIDE**2 if other else _TILE) // block
    ordered = _in_memory_order(rows, other or accesses[0])
    return _flat(Line(tuple(ordered), height, "rows"), Line(tuple(columns), block, "grid"), accesses)


def _reducing(
    kernel: Lowered, accesses: list[Access], leaves: list[Range], kept: frozenset[Range], card: Card
) -> Tiling:
    """The rows are what is reduced, but for a short range that lies between the columns in memory."""
    has_order = any(len(sink.values) > 1 for sink in kernel.sinks)  # The first of equal values wins.
    ordered = _in_memory_order(leaves, accesses[0])
    between = ordered[-1:] if set(ordered[-2:-1]) & kept and ordered[-1].size < 32 and not has_order else []
    columns = [leaf for leaf in ordered if leaf in kept or leaf in between]
    rows = [leaf for leaf in (leaves if has_order else ordered) if leaf not in columns]
    size = size_of(columns)
    is_by_rows = accesses[0].steps.get(ordered[-1]) == 1 and ordered[-1] in rows
    widest = _TRANSPOSED_SIDE if _transposed(accesses, columns if is_by_rows else rows) else 0
    # Where everything is computed, each thread takes many columns, which share what it loads of a row.
    is_computed = accesses[0].nbytes * _LIGHT < size_of(leaves)
    block = min(_padded(size), _WIDEST_COMPUTED if is_computed else widest or (16 if is_by_rows else 128))
    down, across = Line(tuple(rows), _REDUCED_TILE // block, "rows"), Line(tuple(columns), block, "grid")
    return _flat(down, across, accesses, **_divided(down, across.blocks, size, block, card))


def _divided(rows: Line, across: int, width: int, block: int, card: Card) -> dict[str, int]:
    programs = card.multiprocessors * _PROGRAMS_EACH
    most = min(programs * max(block, 128) + width, -(-rows.size // min(rows.block, 32)) * width)
    return {"trips": -(-rows.blocks // max(programs // across, 1)), "most_partials": most}


def _along_rows(kernel: Lowered, accesses: list[Access], card: Card) -> Tiling:
    space = kernel.space
    assert space.rows is not None
    lines = {each: _columns(each, space) for each in space.columns.values()}
    for columns, upright in space.upright.items():
        lines[upright] = Line(
            tuple(upright.leaves()), lines[columns].block, lines[columns].role, lines[columns]
        )
    widest = max((line.block for line in lines.values()), default=1)
    leaves, reduced = space.rows.leaves(), [sink for sink in kernel.sinks if sink.reduced]
    for sink in reduced:
        if set(sink.coordinate.steps()) != {leaf for each in sink.ranges[1:] for leaf in each.leaves()}:
            raise NotFusibleError
    other = None if any(len(sink.values) > 1 for sink in reduced) else _transposed(accesses, leaves)
    leaves = _in_memory_order(leaves, other) if other else leaves
    width = max((size_of(sink.ranges[1:]) for sink in reduced), default=0)
    if space.has_products:
        if widest > WIDEST_TILE:
            raise NotFusibleError
        rows, warps = Line(tuple(leaves), _PRODUCT_ROWS, "rows"), _PRODUCT_WARPS
        options = {"stages": _PRODUCT_STAGES, "most_partials": rows.blocks * width}
    else:
        height = max(_ROW_TILE // widest, _TRANSPOSED_SIDE if other and widest <= _WIDEST_BLOCK else 1)
        rows = Line(tuple(leaves), height, "rows")
        warps = min(height * widest // _ELEMENTS_A_WARP * (1 + bool(reduced)), 8)
        options = _divided(rows, 1, width, widest, card) if reduced else {}
    lines |= {leaf: line for line in (*lines.values(), rows) for leaf in line.leaves}
    return Tiling(rows, None, {**lines, space.rows: rows}, accesses, warps, **options)


def _columns(columns: Range, space: Space) -> Line:
    if space.is_looped(columns):
        return Line(tuple(columns.leaves()), _PRODUCT_BLOCK, "loop")
    block = max(_padded(columns.size), _LEAST_PRODUCT_SIDE * space.has_products)
    return Line(tuple(columns.leaves()), block, "whole")
