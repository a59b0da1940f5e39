"""Where `linear` goes, how it divides, and what it costs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from snugfit.plugin import Axis, Cost, Match, OneOf, Op, OpCall, Rates, Rewrite, TensorMetadata, axes_of
from snugfit_kernels._common.rules import LAUNCHES, Rules, is_contiguous, moving_seconds
from snugfit_kernels._linear.operator import has_linear_kernel, linear_workspace

aten, ours = torch.ops.aten, torch.ops.snugfit

# With fewer rows, launching from Python and splitting the weight take longer than torch's kernel does.
_FEWEST_ROWS, _FEWEST_COLUMNS = 8192, 32
# Of the rate in half precision, for three products at half of it.
_TF32X3_SHARE = 0.14


def _replace(match: Match) -> Any:
    source = match["source"]
    right = match["right"]
    bias = match["bias"]
    is_linear = match["linear"] is not None
    result, matrix = match.value(match.node), match.value(right)
    if not has_linear_kernel(result.dtype, result.device.type) or not is_contiguous(result):
        return None
    if torch.backends.cuda.matmul.fp32_precision == "tf32":  # The user has asked for one product, not three.
        return None
    if matrix.ndim < 2 or set(matrix.shape[:-2]) - {1} or match.value(source).ndim != result.ndim:
        return None
    shape = matrix.shape if is_linear else matrix.shape[:-3:-1]
    if bias is not None and match.value(bias).shape != shape[:1]:
        return None
    is_large = min(shape) >= _FEWEST_COLUMNS and match.roughly(result.numel) >= _FEWEST_ROWS * shape[0]
    if not is_large or not match.may_take(linear_workspace(shape)):
        return None
    weight = right if is_linear else match.transpose(match.reshape(right, matrix.shape[-2:]))
    return match(ours.linear.default, source, weight, bias)


def _axes(call: OpCall, result: TensorMetadata) -> Sequence[Axis]:
    return axes_of(OpCall(aten.linear.default, call.args))


def _cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    columns, depth = call["weight"].shape
    flops, size = 2 * result.numel * depth, linear_workspace((columns, depth))
    busy = rates.busy_share(1, result.numel // max(columns, 1), columns) * depth / (depth + rates.tile / 2)
    work = math.hypot(
        flops / max(_TF32X3_SHARE * rates.half_flops * busy, 1), moving_seconds(call, rates, size)
    )
    return Cost(
        flops,
        size,
        rates.kernel_seconds(max(rates.start_seconds + work, 2 * LAUNCHES * rates.launch_seconds)),
    )


PRODUCTS = OneOf(
    (
        Op([aten.linear.default], ["source", "right", "bias"], "linear"),
        Op([aten.addmm.default], ["bias", "source", "right"]),
        Op([aten.matmul.default, aten.mm.default], ["source", "right"]),
    )
)
REWRITE = Rewrite(PRODUCTS, _replace, stage="inference")
RULES = {ours.linear.default: Rules(_axes, _cost)}
