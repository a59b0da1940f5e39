"""Operators that only choose elements. They cost nothing, as the tensors behind them are read elsewhere."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from snugfit.internal.sizes import bounds
from snugfit_autochunk._generate.indices import ZERO, Coordinate, Index, NotFusibleError, address, reshaped
from snugfit_autochunk._generate.lazy import Lazy, Mask
from snugfit_autochunk._generate.rules import RuleSite, rule
from snugfit_autochunk._generate.values import Formula, Position, Value


def _with(items: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    return *items[:dim], *new, *items[dim + 1 :]


@rule("alias.default detach.default")
def _alias(site: RuleSite, source: Lazy) -> Lazy:
    return replace(source, reduced=None)


@rule("permute.default")
def permuted(site: RuleSite, source: Lazy, dims: Sequence[int]) -> Lazy:
    dims = [dim % len(dims) for dim in dims]
    places = [dims.index(dim) for dim in range(len(dims))]
    shape, order = [source.shape[dim] for dim in dims], [places[dim] for dim in source.order]
    return source.seen_as(shape, lambda index: tuple(index[at] for at in places), order)


@rule("reshape.default")
def reshape(site: RuleSite, source: Lazy, sizes: Sequence[int]) -> Lazy:
    shape = [source.numel // -math.prod(sizes) if size == -1 else size for size in sizes]
    ends = list(accumulate(source.shape, lambda a, b: a * b))

    def rank(dim: int) -> int:
        """That of the source's dimension in which this one starts."""
        before = math.prod(shape[:dim])
        return next((source.order.index(at) for at, end in enumerate(ends) if end > before), len(ends))

    order = sorted(range(len(shape)), key=rank)
    return source.seen_as(shape, lambda index: reshaped(index, shape, source.shape), order)


@rule("expand.default")
def _expand(site: RuleSite, source: Lazy, sizes: Sequence[int], implicit: bool) -> Lazy:
    given = (1,) * (len(sizes) - len(source.shape)) + source.shape
    return source.broadcast(tuple(old if new == -1 else new for old, new in zip(given, sizes, strict=True)))


@rule("slice.Tensor")
def _slice(site: RuleSite, source: Lazy, dim: int, start: int | None, end: int | None, step: int) -> Lazy:
    dim %= len(source.shape)
    first, stop, _ = bounds(start, end, step, source.shape[dim])
    if stop <= first:
        raise NotFusibleError
    return source.seen_as(
        _with(source.shape, dim, (stop - first + step - 1) // step),
        lambda index: _with(index, dim, address([index[dim]], [step]).shifted(first)),
    )


@rule("select.int")
def selected(site: RuleSite, source: Lazy, dim: int, at: int) -> Lazy:
    dim %= len(source.shape)
    place = ZERO.shifted(at % source.shape[dim])
    order = [each - (each > dim) for each in source.order if each != dim]
    return source.seen_as(_with(source.shape, dim), lambda index: (*index[:dim], place, *index[dim:]), order)


@rule("upsample_nearest2d.vec upsample_nearest3d.vec")
def _upsample(
    site: RuleSite, source: Lazy, sizes: Sequence[int] | None, scales: Sequence[float] | None
) -> Lazy:
    """Torch finds the source in float32, which is sure to be exact only for powers of two."""
    scales = scales or [new / old for new, old in zip(sizes or (), source.shape[2:], strict=True)]
    if any(each not in (1, 2, 4, 8) for each in scales):
        raise NotFusibleError
    factors = [1, 1, *map(int, scales)]
    return source.seen_as(
        [size * factor for size, factor in zip(source.shape, factors, strict=True)],
        lambda index: tuple(each.divided(factor)[0] for each, factor in zip(index, factors, strict=True)),
    )


@rule("cat.default")
def _join(site: RuleSite, parts: Sequence[Lazy], dim: int) -> Lazy:
    """Every part is read where it exists, so this serves only a few."""
    if len(parts) > 4 or not site.dtype.is_floating_point:
        raise NotFusibleError
    first, dim = parts[0].to(site.dtype), dim % len(parts[0].shape)
    if len(parts) == 1:
        return replace(first, reduced=None)
    rest, length = _join(site, parts[1:], dim), first.shape[dim]

    def make(index: Index, mask: Mask) -> Value:
        if site.space.has_products:  # Such a kernel took three times as long as two.
            raise NotFusibleError
        beyond = index[dim].shifted(-length)
        is_first = _is_negative(beyond)
        masks = [is_first, Formula(torch.bool, [is_first], "~{}")]
        masks = [each if mask is None else Formula(torch.bool, [mask, each], "{} & {}") for each in masks]
        values = first.at(index, masks[0]), rest.at(_with(index, dim, beyond), masks[1])
        return Formula(site.dtype, [is_first, *values], "tl.where({}, {}, {})")

    shape = _with(first.shape, dim, length + rest.shape[dim])
    return Lazy(shape, site.dtype, make, first.order, max(first.rows, rest.rows))


def _is_negative(coordinate: Coordinate) -> Value:
    """With the offset on the right, Triton sees that neighbours agree, and loads them together."""
    sides = Coordinate(coordinate.terms), ZERO.shifted(-coordinate.offset)
    return Formula(torch.bool, [Position(torch.int32, (), each) for each in sides], "{} < {}")
