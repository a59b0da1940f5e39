# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""What generated kernels call. They see all of this module's names, and it is imported on first use."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

_INFINITY = tl.constexpr(float("inf"))
_LOGISTIC = tl.constexpr("ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;")
_NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return tl.div_rn(a, b) if EXACT else a / b


@triton.jit
def exponential(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return libdevice.exp(x) if EXACT else tl.exp(x)


@triton.jit
def rough_logistic(x: tl.tensor) -> tl.tensor:
    """Four instructions. Triton's own functions take ten more, for numbers that are lost beside the 1."""
    return tl.inline_asm_elementwise(_LOGISTIC, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)


@triton.jit
def logistic(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return tl.div_rn(1.0, 1 + libdevice.exp(-x)) if EXACT else rough_logistic(x)


@triton.jit
def silu(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, 1 + libdevice.exp(-x)) if EXACT else x * rough_logistic(x)


@triton.jit
def silu_slope(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    share = logistic(x, EXACT)
    return share * tl.fma(x, 1 - share, 1.0)


@triton.jit
def _gelu_argument(x: tl.tensor) -> tl.tensor:
    return 0.7978845608028654 * tl.fma(x * x * x, 0.044715, x)


@triton.jit
def gelu(x: tl.tensor, BY_TANH: tl.constexpr) -> tl.tensor:
    curve = libdevice.tanh(_gelu_argument(x)) if BY_TANH else libdevice.erf(x * 0.7071067811865476)
    return 0.5 * x * (1 + curve)


@triton.jit
def gelu_slope(x: tl.tensor, BY_TANH: tl.constexpr) -> tl.tensor:
    if BY_TANH:
        curve = libdevice.tanh(_gelu_argument(x))
        density = 0.3989422804014327 * tl.fma(-curve, curve, 1.0) * tl.fma(x * x, 0.134145, 1.0)
    else:
        curve = libdevice.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * libdevice.exp(-0.5 * x * x)
    return tl.fma(x, density, 0.5 * (1 + curve))


@triton.jit
def checked_index(index: tl.tensor, size: tl.tensor, WRAPS: tl.constexpr) -> tl.tensor:
    if WRAPS:
        index = tl.where(index < 0, index + size, index)
    is_inside = (index >= 0) & (index < size)
    tl.device_assert(is_inside, "index out of bounds")
    return tl.where(is_inside, index, 0).to(tl.int64)


@triton.jit
def sum_along(x: tl.tensor, inside: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(x if inside is None else tl.where(inside, x, 0.0), AXIS, keep_dims=True)


@triton.jit
def max_along(x: tl.tensor, inside: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Triton's own passes over NaN."""
    x = x if inside is None else tl.where(inside, x, -_INFINITY)
    return tl.max(x, AXIS, keep_dims=True) + tl.sum(tl.where(x == x, 0.0, x), AXIS, keep_dims=True)


@triton.jit
def min_along(x: tl.tensor, inside: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return -max_along(-x, inside, AXIS)


@triton.jit
def sum_step(total: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(inside, total + x, total)


@triton.jit
def sum_fold(total: tl.tensor) -> tl.tensor:
    return sum_along(total, None, 0)


@triton.jit
def max_step(highest: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(inside, larger(highest, x), highest)


@triton.jit
def max_fold(highest: tl.tensor) -> tl.tensor:
    return max_along(highest, None, 0)


@triton.jit
def min_step(lowest: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(inside, smaller(lowest, x), lowest)


@triton.jit
def min_fold(lowest: tl.tensor) -> tl.tensor:
    return min_along(lowest, None, 0)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) == _INFINITY, 0.0, x)


@triton.jit
def logsumexp_step(highest: tl.tensor, total: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """One exponential serves, as the larger of the two weighs 1."""
    x = tl.where(inside, x, -_INFINITY)
    raised = larger(highest, x)
    weight = libdevice.exp(smaller(highest, x) - _finite(raised))
    return raised, tl.where(x > highest, tl.fma(total, weight, 1.0), total + weight)


@triton.jit
def logsumexp_fold(highest: tl.tensor, total: tl.tensor) -> tl.tensor:
    top = max_along(highest, None, 0)
    found = libdevice.log(sum_along(total * libdevice.exp(highest - _finite(top)), None, 0)) + _finite(top)
    return tl.where(top == _INFINITY, top, found)


@triton.jit
def moments_step(
    count: tl.tensor, mean: tl.tensor, squares: tl.tensor, x: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """Welford's."""
    count += inside.to(tl.float32)
    distance = tl.where(inside, x - mean, 0.0)
    share = tl.div_rn(1.0, tl.maximum(count, 1.0))
    return count, tl.fma(distance, share, mean), tl.fma(distance * (1 - share), distance, squares)


@triton.jit
def moments_join(
    count: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    its_count: tl.tensor,
    its_mean: tl.tensor,
    its_squares: tl.tensor,
    inside: tl.tensor,
) -> tl.tuple:
    """Chan's. Outside, the other's three are zeros."""
    total, distance = count + its_count, tl.where(inside, its_mean - mean, 0.0)
    share = tl.div_rn(its_count, tl.maximum(total, 1.0))
    return (
        total,
        tl.fma(distance, share, mean),
        tl.fma(distance * share * count, distance, squares + its_squares),
    )


@triton.jit
def moments_fold(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    total = sum_along(count, None, 0)
    centre = tl.div_rn(sum_along(count * mean, None, 0), total)
    return total, centre, sum_along(tl.fma(count * (mean - centre), mean - centre, squares), None, 0)


@triton.jit
def argmax_step(
    highest: tl.tensor, place: tl.tensor, x: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """As in torch, the first NaN wins, or else the first of the highest."""
    wins = inside & ((place == _NOWHERE) | (x > highest) | ((x != x) & (highest == highest)))
    return tl.where(wins, x, highest), tl.where(wins, at.to(tl.int32), place)


@triton.jit
def argmax_join(
    best: tl.tensor, place: tl.tensor, x: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    return argmax_step(best, place, x, at.to(tl.int32, bitcast=True), inside)


@triton.jit
def argmax_fold(highest: tl.tensor, place: tl.tensor) -> tl.tuple:
    top = max_along(highest, None, 0)
    first = tl.min(tl.where((highest == top) | (highest != highest), place, _NOWHERE), 0, keep_dims=True)
    return top, first.to(tl.float32, bitcast=True)


@triton.jit
def argmin_step(
    lowest: tl.tensor, place: tl.tensor, x: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    highest, place = argmax_step(-lowest, place, -x, at, inside)
    return -highest, place


@triton.jit
def argmin_join(
    best: tl.tensor, place: tl.tensor, x: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    return argmin_step(best, place, x, at.to(tl.int32, bitcast=True), inside)


@triton.jit
def argmin_fold(lowest: tl.tensor, place: tl.tensor) -> tl.tuple:
    top, first = argmax_fold(-lowest, place)
    return -top, first
