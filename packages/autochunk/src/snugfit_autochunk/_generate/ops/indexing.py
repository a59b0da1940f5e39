"""Gathers along one dimension, and the sums that scatter along one, as over the edges of a graph."""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit_autochunk._generate.indices import Coordinate, Index, Lookup, NotFusibleError
from snugfit_autochunk._generate.lazy import Lazy, Mask, combined
from snugfit_autochunk._generate.rules import RuleSite, Write, rule
from snugfit_autochunk._generate.values import WIDE, Formula, Position, Value


def _checked(places: Lazy, size: int, wraps: bool) -> Lazy:
    """One that is out of range asserts on the device, as in torch's kernels."""
    if places.dtype not in (torch.int32, torch.int64) or not places.shape:
        raise NotFusibleError
    limit = Position(torch.int32, (), Coordinate((), size))
    text = f"checked_index({{}}, {{}}, {wraps})"
    return combined(lambda each: Formula(torch.int64, [each, limit], text, 6), torch.int64, [places])


def _gathered(source: Lazy, dim: int, places: Lazy, wraps: bool) -> Lazy:
    size, end = source.shape[dim], dim + len(places.shape)
    places = _checked(places, size, wraps)
    found: dict[Value, Coordinate] = {}

    def make(index: Index, mask: Mask) -> Value:
        place = places.at(index[dim:end], mask)
        coordinate = found.setdefault(place, Coordinate.of(Lookup(size, place)))
        return source.at((*index[:dim], coordinate, *index[end:]), mask)

    shape = (*source.shape[:dim], *places.shape, *source.shape[dim + 1 :])
    return Lazy(shape, source.dtype, make, tuple(range(len(shape))))


def _only_index(indices: Sequence[Lazy | None]) -> tuple[int, Lazy]:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) != 1:
        raise NotFusibleError
    return given[0]


@rule("index.Tensor")
def _index(site: RuleSite, source: Lazy, indices: Sequence[Lazy | None]) -> Lazy:
    return _gathered(source, *_only_index(indices), wraps=True)


@rule("index_select.default")
def _select(site: RuleSite, source: Lazy, dim: int, places: Lazy) -> Lazy:
    if not source.shape:
        raise NotFusibleError
    return _gathered(source, dim % len(source.shape), places, wraps=False)


@rule("embedding.default")
def _embed(site: RuleSite, table: Lazy, places: Lazy, *options: Any) -> Lazy:
    return _gathered(table, 0, places, wraps=False)


def _scattered(target: Lazy, dim: int, places: Lazy, source: Lazy, wraps: bool) -> Write:
    """The additions are atomic, so their order differs from run to run, as `index_add_`'s does."""
    if target.dtype != WIDE or len(places.shape) != 1 or torch.are_deterministic_algorithms_enabled():
        raise NotFusibleError
    shape = (*target.shape[:dim], *places.shape, *target.shape[dim + 1 :])
    if source.shape != shape:
        raise NotFusibleError
    return Write(target, source.to(WIDE), dim, _checked(places, target.shape[dim], wraps))


@rule("index_add_.default")
def _add_at(site: RuleSite, target: Lazy, dim: int, places: Lazy, source: Lazy, alpha: float) -> Write:
    if not target.shape:
        raise NotFusibleError
    return _scattered(
        target, dim % len(target.shape), places, source if alpha == 1 else source * alpha, False
    )


@rule("index_put_.default")
def _put(
    site: RuleSite, target: Lazy, indices: Sequence[Lazy | None], source: Lazy, accumulate: bool
) -> Write:
    if not accumulate:
        raise NotFusibleError
    return _scattered(target, *_only_index(indices), source, wraps=True)
