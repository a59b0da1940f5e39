"""Reductions. A very short one is spelled out, and one along a row is done by the program that has the row.

Any other is shared among programs, so nothing in the same kernel can read its result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from snugfit_autochunk._generate.indices import Coordinate, Index, NotFusibleError
from snugfit_autochunk._generate.lazy import Lazy, Mask, Reduced, formula
from snugfit_autochunk._generate.ops.views import reshape, selected
from snugfit_autochunk._generate.rules import RuleSite, rule
from snugfit_autochunk._generate.values import WIDE, Across, Value

WIDEST_ROW = 8192
"""A row's float32 values then take 32 registers in each of 256 threads."""
_LONGEST_SPELLED = 16
_STEPS = {"sum": "{} + {}", "max": "larger({}, {})", "min": "smaller({}, {})"}
Dims = Sequence[int] | int | None


def along_rows(site: RuleSite, kind: str, source: Lazy) -> Lazy:
    """Over the last dimension, which is kept."""
    *leading, width = source.shape

    def make(index: Index, mask: Mask) -> Value:
        site.space.check_rows(index[:-1], mask)
        if not 1 < width <= WIDEST_ROW:
            raise NotFusibleError
        columns = site.space.whole(width)
        return Across(WIDE, [source.at((*index[:-1], Coordinate.of(columns))).to(WIDE)], kind, columns)

    return Lazy((*leading, 1), WIDE, make, rows_first(source), math.prod(leading), is_whole=True)


def rows_first(source: Lazy) -> tuple[int, ...]:
    last = len(source.shape) - 1
    return *(dim for dim in source.order if dim != last), last


def shared(kind: str, source: Lazy, dims: Dims, keepdim: bool, count: int = 1, **options: Any) -> list[Lazy]:
    def refuse(index: Index, mask: Mask) -> Value:
        raise NotFusibleError

    dims = _listed(source, dims)
    shape = tuple(1 if dim in dims else n for dim, n in enumerate(source.shape) if keepdim or dim not in dims)
    reduced = Reduced(kind, source, dims, shape, **options)
    return [Lazy(shape, WIDE, refuse, tuple(range(len(shape))), reduced=(reduced, at)) for at in range(count)]


def _listed(source: Lazy, dims: Dims) -> tuple[int, ...]:
    if not source.shape or not source.dtype.is_floating_point:
        raise NotFusibleError
    dims = [dims] if isinstance(dims, int) else dims or range(len(source.shape))
    return tuple(sorted(dim % len(source.shape) for dim in dims))


def reduction(kind: str, site: RuleSite, source: Lazy, dims: Dims = None, keepdim: bool = False) -> Lazy:
    (result,) = shared(kind, source, dims, keepdim)
    if _listed(source, dims) != (len(source.shape) - 1,):
        return result
    if source.shape[-1] > _LONGEST_SPELLED or source.rows:
        return replace(reshape(site, along_rows(site, kind, source), result.shape), reduced=result.reduced)
    site.space.fixed.append(source.shape[-1])
    terms = (selected(site, source, -1, at) for at in range(source.shape[-1]))
    return reshape(site, reduce(partial(formula, _STEPS[kind]), terms), result.shape)


def _in_dtype(site: RuleSite, source: Lazy) -> Lazy:
    if not site.dtype.is_floating_point:
        raise NotFusibleError
    return source.to(site.dtype)


@rule("sum.dim_IntList")
def _sum(site: RuleSite, source: Lazy, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Lazy:
    return reduction("sum", site, _in_dtype(site, source), dims, keepdim)


@rule("mean.dim")
def _mean(site: RuleSite, source: Lazy, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Lazy:
    source = _in_dtype(site, source)
    count = math.prod(source.shape[dim] for dim in _listed(source, dims))
    return reduction("sum", site, source * (1 / count), dims, keepdim)


def _of_all(function: Callable[[RuleSite, Lazy], Lazy], site: RuleSite, source: Lazy, dtype: Any) -> Lazy:
    return function(site, source)


def _extreme(kind: str, site: RuleSite, source: Lazy, dim: int, keepdim: bool) -> list[Lazy]:
    return shared(f"arg{kind}", source, dim, keepdim, 2)


def _place(kind: str, site: RuleSite, source: Lazy, dim: int | None, keepdim: bool) -> Lazy:
    if dim is None:
        raise NotFusibleError
    return _extreme(kind, site, source, dim, keepdim)[1]


rule("sum.default")(partial(_of_all, _sum))
rule("mean.default")(partial(_of_all, _mean))
for _kind in ("max", "min"):
    rule(f"a{_kind}.default {_kind}.default")(partial(reduction, _kind))
    rule(f"{_kind}.dim")(partial(_extreme, _kind))
    rule(f"arg{_kind}.default")(partial(_place, _kind))


@rule("logsumexp.default")
def _log_of_sum(site: RuleSite, source: Lazy, dims: Dims, keepdim: bool) -> Lazy:
    return shared("logsumexp", source, dims, keepdim)[0]


@rule("var_mean.correction var_mean.dim")
def _moments(site: RuleSite, source: Lazy, dims: Dims, correction: float | None, keepdim: bool) -> list[Lazy]:
    return shared(
        "moments", source, dims, keepdim, 2, correction=1 if correction is None else float(correction)
    )


@rule("softmax.int")
def _softmax(site: RuleSite, source: Lazy, dim: int, dtype: torch.dtype | None) -> Lazy:
    if _listed(source, dim) != (len(source.shape) - 1,):
        raise NotFusibleError
    source, is_exact = source.to(site.dtype), site.dtype == WIDE
    shifted = source - along_rows(site, "max", source)
    weights = formula(f"exponential({{}}, {is_exact})", shifted, instructions=6)
    return formula(f"quotient({{}}, {{}}, {is_exact})", weights, along_rows(site, "sum", weights))
