"""The temporaries of normalisations and of softmax."""

from __future__ import annotations

import math

import torch

from snugfit._graph.layouts import (
    HALF,
    is_channels_last,
    is_dense_channels_last,
)
from snugfit._graph.values import is_contiguous, is_dense
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies, wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, "layer_norm.default")
def _layer_norm(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    rows = source.numel // max(math.prod(call["normalized_shape"]), 1)
    return [*copies(call.inputs), *[rows * wide_itemsize(source)] * 2]


@entry(TEMPORARIES, "rms_norm.default")
def _rms_norm(call: OpCall, outputs: Outputs) -> list[int] | None:
    fused = call.inputs[0].device.type == "cuda" and len({tensor.dtype for tensor in call.inputs}) == 1
    return _layer_norm(call, outputs)[:-1] if fused else _eager_rms_norm(call)


def _eager_rms_norm(call: OpCall) -> list[int]:
    source = call.inputs[0]
    whole, rows = (
        source.numel * wide_itemsize(source),
        source.numel // max(math.prod(call["normalized_shape"]), 1),
    )
    return (
        [whole] * (3 if source.dtype in HALF else 1) + [rows * wide_itemsize(source)] * 3 + copies([source])
    )


@entry(TEMPORARIES, "group_norm.default batch_norm.default")
def _channel_norm(call: OpCall, outputs: Outputs) -> list[int]:
    source, cpu = call.inputs[0], call.inputs[0].device.type == "cpu"
    as_it_is = is_contiguous(source) or (is_dense_channels_last(source) and is_channels_last(outputs[0]))
    samples = source.shape[0] if call.op is torch.ops.aten.group_norm.default else 1
    per_channel = samples * source.shape[1] * wide_itemsize(source)
    if call.op is torch.ops.aten.batch_norm.default and not call["training"]:
        # With given statistics it reads any strides, unless cuDNN takes it.
        as_it_is |= cpu or call["weight"] is None or source.dtype == torch.bfloat16
    return [source.nbytes] * (not as_it_is) + [per_channel] * (4 + 2 * cpu * torch.get_num_threads())


@entry(TEMPORARIES, "softmax.int log_softmax.int")
def _softmax(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    widens_itself = source.device.type == "cuda" and (source.dtype, output.dtype) == (
        torch.float16,
        torch.float32,
    )
    rows = source.numel // max(source.shape[call["dim"]], 1) if source.ndim else 0
    if source.dtype == output.dtype or widens_itself:
        return [*copies([source]), 16 * rows * (call.op is torch.ops.aten.log_softmax.int)]
    return [output.nbytes] * (2 if is_dense(source) and not is_contiguous(source) else 1)


@entry(TEMPORARIES, "_safe_softmax")
def _safe_softmax(call: OpCall, outputs: Outputs) -> list[int]:
    return [outputs[0].numel, outputs[0].numel // max(outputs[0].shape[call["dim"]], 1), *copies(call.inputs)]
