"""Floating-point operations. A multiply-add counts two; other operators count one an element."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from snugfit._graph.layouts import CONVOLUTIONS
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.tables import FLOPS
from snugfit_meta_prop._operators import (
    FUSED_ATTENTION,
    REDUCTIONS,
    TILED_COPY,
    entry,
    is_pointwise,
    operators,
)

ACCUMULATING_PRODUCTS = [
    *operators("addmm_.default baddbmm_.default"),
    torch.ops.snugfit.add_product_.default,
]
_MOVES_ONLY = set(operators("_to_copy clone contiguous copy.default fill zeros_like ones_like full_like"))


def flops_of(call: OpCall, outputs: Sequence[TensorMetadata]) -> int:
    if call.op in FLOPS:
        return FLOPS[call.op](call, outputs[0])
    if call.op is TILED_COPY:
        return 0
    if call.op in REDUCTIONS:
        return call.inputs[0].numel
    return outputs[0].numel if outputs and is_pointwise(call.op) and call.op not in _MOVES_ONLY else 0


@entry(FLOPS, "mm bmm mv dot linear.default matmul.default _grouped_mm.default")
def _product(call: OpCall, output: TensorMetadata) -> int:
    return 2 * output.numel * call.inputs[0].shape[-1]


@entry(FLOPS, [*operators("addmm baddbmm addmv"), *ACCUMULATING_PRODUCTS])
def _product_and_sum(call: OpCall, output: TensorMetadata) -> int:
    return 2 * output.numel * call.inputs[1].shape[-1]


@entry(FLOPS, CONVOLUTIONS)
def _convolution(call: OpCall, output: TensorMetadata) -> int:
    transposed = "transpose" in call.op.name() or call.named().get("transposed")
    return 2 * (call.inputs[0] if transposed else output).numel * math.prod(call.inputs[1].shape[1:])


@entry(FLOPS, [*operators("scaled_dot_product_attention.default"), FUSED_ATTENTION])
def _attention(call: OpCall, output: TensorMetadata) -> int:
    query, key, value = call.inputs[:3]
    scores = math.prod(output.shape[:-1]) * key.shape[-2]
    return scores * (query.shape[-1] + value.shape[-1]) * (1 if call.named().get("is_causal") else 2)


@entry(FLOPS, "_cdist_forward")
def _distances(call: OpCall, output: TensorMetadata) -> int:
    return 3 * output.numel * call.inputs[0].shape[-1]


@entry(FLOPS, "layer_norm group_norm rms_norm softmax log_softmax _softmax _log_softmax _safe_softmax")
def _normalisation(call: OpCall, output: TensorMetadata) -> int:
    return 5 * output.numel
