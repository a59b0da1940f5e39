"""The temporaries, FLOPs and time of our own kernels."""

from __future__ import annotations

import math

import torch

from snugfit._graph.infer import meta_arguments, plain_dispatch
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels._add_product import cublas_widens, widening_workspace
from snugfit_kernels._attention_gradients import gradient_workspace, statistics_workspace
from snugfit_kernels._cross_entropy import cross_entropy_workspace, weighing_workspace
from snugfit_kernels._keyed_mask import keyed_mask_workspace
from snugfit_kernels._layer_norm import has_layer_norm_kernel
from snugfit_kernels._linear import linear_workspace
from snugfit_kernels._problem import Wanted, signature_of
from snugfit_meta_prop._cost.flops import ACCUMULATING_PRODUCTS
from snugfit_meta_prop._cost.products import _gemm
from snugfit_meta_prop._cost.seconds import Rates, tiled_share
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, WORK, Outputs
from snugfit_meta_prop._operators import FUSED_ATTENTION, entry

aten, ours = torch.ops.aten, torch.ops.snugfit

# A call of one of our operators goes through Python and Triton's launcher.
_LAUNCHES = 4
# Of the rate in half precision, for three products at half of it.
_TF32X3_SHARE = 0.14
_BLOCK_LAUNCHES, _BLOCK_BYTES_A_SCORE = 40, 16
_WANTED = {
    ours.attention_query_gradient.default: Wanted.QUERY,
    ours.attention_key_value_gradients.default: Wanted.KEY_AND_VALUE,
}
_ATTENTION_GRADIENTS = [*_WANTED, ours.attention_bias_gradient.default]
_CROSS_ENTROPY = [ours.cross_entropy_rows.default, ours.cross_entropy_gradient.default]


@entry(TEMPORARIES, [ours.keyed_mask.default])
def _mask_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    return [keyed_mask_workspace(outputs[0].shape, outputs[0].device.type)]


@entry(WORK, [ours.keyed_mask.default])
def _mask_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """The hash is about 25 instructions on 32-bit integers, each the time of four FLOPs. On the CPU
    it is a dozen passes over a block."""
    each = 100 if output.device.type == "cuda" else 400
    return max(each * output.numel / rates.fp32_flops, moving, _LAUNCHES * rates.launch_seconds)


@entry(TEMPORARIES, ACCUMULATING_PRODUCTS)
def _product_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    total, left, right = call.inputs
    if left.dtype == total.dtype or cublas_widens(left.dtype, total.device.type):
        return _gemm(call.inputs, total)
    return [widening_workspace(left.shape, right.shape, total.device.type)]


FLOPS[ours.linear.default] = FLOPS[aten.linear.default]
FLOPS[ours.layer_norm.default] = FLOPS[aten.layer_norm.default]


@entry(TEMPORARIES, [ours.linear.default])
def _split_weight(call: OpCall, outputs: Outputs) -> list[int]:
    return [linear_workspace(call["weight"].shape)]


@entry(WORK, [ours.linear.default])
def _linear_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    columns, depth = call["weight"].shape
    busy = tiled_share(rates, 1, output.numel // max(columns, 1), columns) * depth / (depth + rates.tile / 2)
    work = math.hypot(flops / max(_TF32X3_SHARE * rates.half_flops * busy, 1), moving)
    return max(rates.start_seconds + work, 2 * _LAUNCHES * rates.launch_seconds)


@entry(TEMPORARIES, [ours.layer_norm.default])
def _norm_workspace(call: OpCall, outputs: Outputs) -> list[int] | None:
    source, dtypes = call["input"], {each.dtype for each in call.inputs}
    if has_layer_norm_kernel(source.shape[-1], dtypes, source.device.type):
        return []
    twin = OpCall(aten.layer_norm.default, (source, source.shape[-1:], call["weight"], call["bias"]))
    return TEMPORARIES[twin.op](twin, outputs)


@entry(WORK, [ours.layer_norm.default])
def _norm_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return max(1.1 * moving, _LAUNCHES * rates.launch_seconds)


FLOPS[ours.attention_with_statistics.default] = FLOPS[FUSED_ATTENTION]
WORK[ours.attention_with_statistics.default] = WORK[FUSED_ATTENTION]


@entry(TEMPORARIES, [ours.attention_with_statistics.default])
def _statistics_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    with plain_dispatch():
        return [statistics_workspace(signature_of(*meta_arguments(call)[0][:5]), outputs[0].device.type)]


def _wanted(call: OpCall) -> Wanted:
    return _WANTED[call.op] if call.op in _WANTED else Wanted(call["index"])


@entry(TEMPORARIES, _ATTENTION_GRADIENTS)
def _gradient_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    with plain_dispatch():
        operands, wide = meta_arguments(call)[0], call.named().get("wide", False)
        return [gradient_workspace(_wanted(call), wide, operands, outputs[0].device.type)]


def _score_count(call: OpCall) -> int:
    return int(math.prod(call["gradient"].shape[:-1]) * call["key"].shape[-2])


@entry(FLOPS, _ATTENTION_GRADIENTS)
def _gradient_flops(call: OpCall, output: TensorMetadata) -> int:
    """Two products make the scores and their gradient, and one more each gradient but a bias's."""
    head, value = call["key"].shape[-1], call["value"].shape[-1]
    own = {Wanted.QUERY: head, Wanted.KEY_AND_VALUE: head + value}.get(_wanted(call), 0)
    return int(2 * _score_count(call) * (head + value + own))


@entry(WORK, _ATTENTION_GRADIENTS)
def _gradient_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """The kernels are taken to keep the forward's rate. Blocks make about ten passes over cached scores."""
    if call["saved"]:
        return WORK[FUSED_ATTENTION](call, call["gradient"], rates, flops, moving)
    passes = _score_count(call) * _BLOCK_BYTES_A_SCORE / rates.bytes_per_second
    return flops / rates.fp32_flops + passes + moving + _BLOCK_LAUNCHES * rates.launch_seconds


@entry(TEMPORARIES, _CROSS_ENTROPY)
def _cross_entropy_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    logits = call["logits"]
    return [cross_entropy_workspace(logits.shape, logits.dtype, len(outputs) == 1, logits.device.type)]


@entry(FLOPS, _CROSS_ENTROPY)
def _cross_entropy_flops(call: OpCall, output: TensorMetadata) -> int:
    return 5 * call.inputs[0].numel


@entry(WORK, _CROSS_ENTROPY)
def _cross_entropy_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    if output.device.type != "cuda":
        return moving + 8 * flops / rates.fp32_flops + _BLOCK_LAUNCHES / 2 * rates.launch_seconds
    # One program takes a whole row through the forward, so few rows leave most of the card idle.
    busy = 1 if output.ndim == 2 else min(max(output.numel, 1) / (2 * rates.tiles), 1)
    return max(1.2 * moving / busy, _LAUNCHES * rates.launch_seconds)


@entry(TEMPORARIES, [ours.weigh_labels.default])
def _label_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    return [weighing_workspace(outputs[0].numel, outputs[0].device.type)]


@entry(WORK, [ours.weigh_labels.default])
def _label_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return moving + 2 * _LAUNCHES * rates.launch_seconds
