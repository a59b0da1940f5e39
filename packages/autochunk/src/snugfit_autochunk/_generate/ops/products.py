"""Products of many rows with one matrix, on the tensor cores; and with a few vectors, as sums."""

import math
from typing import Any

from snugfit.internal.layouts import HALF
from snugfit_autochunk._generate.indices import Coordinate, Index, NotFusibleError, Range
from snugfit_autochunk._generate.lazy import Lazy, Mask
from snugfit_autochunk._generate.ops.reductions import reduction, rows_first
from snugfit_autochunk._generate.ops.views import permuted, reshape
from snugfit_autochunk._generate.rules import RuleSite, rule
from snugfit_autochunk._generate.values import WIDE, TileProduct, Value

WIDEST_TILE = 256
"""A program holds whole rows of the operand, or of the result. Where both are wider, cuBLAS is faster."""
WIDEST_UNLOOPED = 128
MOST_VECTORS = 3
# Every program reads the whole matrix, so it has to stay in the L2 cache.
_LARGEST_MATRIX = 1 << 20


def _product(site: RuleSite, left: Lazy, right: Lazy) -> Lazy:
    if len(left.shape) < 2 or left.dtype != right.dtype or not left.dtype.is_floating_point:
        raise NotFusibleError
    if len(right.shape) == 1:
        return reduction("sum", site, left * right, -1)
    if right.numel != math.prod(right.shape[-2:]) or len(right.shape) > len(left.shape):
        raise NotFusibleError
    right = reshape(site, right, right.shape[-2:])
    if right.shape[1] <= MOST_VECTORS and not left.rows:
        return reduction("sum", site, reshape(site, left, [*left.shape, 1]) * right, -2)
    return _on_tensor_cores(site, left, right)


def _on_tensor_cores(site: RuleSite, left: Lazy, right: Lazy) -> Lazy:
    space, (depth, width) = site.space, right.shape
    if left.dtype not in HALF or right.rows or right.numel > _LARGEST_MATRIX or min(right.shape) < 2:
        raise NotFusibleError
    space.has_products = True

    def make(index: Index, mask: Mask) -> Value:
        space.check_rows(index[:-1], mask)
        columns = next(iter(roots := index[-1].roots()), None)
        if columns is None or len(roots) > 1 or columns not in space.columns.values():
            raise NotFusibleError
        if space.is_looped(columns):
            is_resident = True
        else:
            is_resident = depth * max(columns.size, WIDEST_UNLOOPED) <= WIDEST_UNLOOPED**2
        if (depth if space.is_looped(columns) else columns.size) > WIDEST_TILE:
            raise NotFusibleError
        inner = space.whole(depth) if is_resident else space.in_blocks(depth)
        upright = space.upright.setdefault(inner, Range(depth))
        operands = left.at((*index[:-1], Coordinate.of(inner))), right.at((Coordinate.of(upright), index[-1]))
        return TileProduct(WIDE, operands, inner, columns)

    leading = left.shape[:-1]
    return Lazy((*leading, width), WIDE, make, rows_first(left), math.prod(leading), depth > WIDEST_TILE)


rule("mm.default matmul.default mv.default")(_product)


@rule("linear.default")
def _linear(site: RuleSite, source: Lazy, weight: Lazy, bias: Lazy | None) -> Lazy:
    result = _product(site, source, permuted(site, weight, range(len(weight.shape))[::-1]))
    return result if bias is None else result + bias


@rule("addmm.default")
def _add_product(site: RuleSite, bias: Lazy, left: Lazy, right: Lazy, *scales: Any) -> Lazy:
    if scales != (1, 1):
        raise NotFusibleError
    return _product(site, left, right) + bias
