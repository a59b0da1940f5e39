"""The temporaries of normalisations and of softmax."""

from __future__ import annotations

import math

import torch

from snugfit._graph.infer import infer
from snugfit._graph.layouts import (
    HALF,
    is_channels_last,
    is_dense_channels_last,
)
from snugfit._graph.values import is_contiguous, is_dense
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies, perhaps, wide_itemsize
from snugfit_meta_prop._cost.norm_gradients import CUDNN_NORM_BYTES, channel_staging
from snugfit_meta_prop._cost.tables import TEMPORARIES, Guess, Outputs
from snugfit_meta_prop._cost.temporaries import usual_temporaries
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, "layer_norm.default")
def _layer_norm(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    rows = source.numel // max(math.prod(call["normalized_shape"]), 1)
    return [*copies(call.inputs), *[rows * wide_itemsize(source)] * 2]


@entry(TEMPORARIES, "rms_norm.default")
def _rms_norm(call: OpCall, outputs: Outputs) -> list[int] | None:
    if call.inputs[0].dtype.is_complex:
        return [Guess(call.inputs[0].nbytes)] * 2
    fused = call.inputs[0].device.type == "cuda" and len({tensor.dtype for tensor in call.inputs}) == 1
    return _layer_norm(call, outputs)[:-1] if fused else _eager_rms_norm(call)


def _eager_rms_norm(call: OpCall) -> list[int]:
    source = call.inputs[0]
    whole, rows = (
        source.numel * wide_itemsize(source),
        source.numel // max(math.prod(call["normalized_shape"]), 1),
    )
    weights = [each.numel * wide_itemsize(source) for each in call.inputs[1:] if each.dtype in HALF]
    more = [*[whole] * 2 * (source.dtype in HALF), *weights, *copies([source])]
    # With no weight, the squares may be freed before the result is made.
    squares = [whole] if call["weight"] is not None else perhaps([whole])
    return [*squares, *[rows * wide_itemsize(source)] * 3, *perhaps(more)]


@entry(TEMPORARIES, "group_norm.default batch_norm.default")
def _channel_norm(call: OpCall, outputs: Outputs) -> list[int]:
    source, cpu = call.inputs[0], call.inputs[0].device.type == "cpu"
    if not source.numel:
        return []
    as_it_is = is_contiguous(source) or (is_dense_channels_last(source) and is_channels_last(outputs[0]))
    samples = source.shape[0] if call.op is torch.ops.aten.group_norm.default else 1
    per_channel = samples * source.shape[1] * wide_itemsize(source)
    if call.op is torch.ops.aten.batch_norm.default and not call["training"]:
        # With given statistics it reads any strides, unless cuDNN takes it.
        as_it_is |= cpu or call["weight"] is None or source.dtype == torch.bfloat16
    vectors = perhaps([*[per_channel] * (4 + 2 * cpu * torch.get_num_threads()), *copies(call.inputs[1:])])
    if not cpu and call.op is torch.ops.aten.batch_norm.default and call["training"]:
        # It is the slow `var_mean` where neither cuDNN nor a kernel of torch's reads these strides.
        moments = OpCall(torch.ops.aten.var_mean.correction, (source, [0, *range(2, source.ndim)]))
        slow = usual_temporaries(moments, infer(moments).output) * (not as_it_is)
        cudnn = [CUDNN_NORM_BYTES] * is_channels_last(source)
        vectors += perhaps([*channel_staging(source, source.shape[1]), *slow, *cudnn])
    if as_it_is or call.op is torch.ops.aten.group_norm.default:
        return [source.nbytes] * (not as_it_is) + vectors
    return [*perhaps([source.numel * wide_itemsize(source)]), *vectors]


@entry(TEMPORARIES, "softmax.int log_softmax.int")
def _softmax(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    widens_itself = source.device.type == "cuda" and (source.dtype, output.dtype) == (
        torch.float16,
        torch.float32,
    )
    rows = source.numel // max(source.shape[call["dim"]], 1) if source.ndim else 0
    if source.dtype == output.dtype or widens_itself:
        return [*copies([source]), *perhaps([16 * rows]) * (call.op is torch.ops.aten.log_softmax.int)]
    return [output.nbytes] * (2 if is_dense(source) and not is_contiguous(source) else 1)


@entry(TEMPORARIES, "_safe_softmax")
def _safe_softmax(call: OpCall, outputs: Outputs) -> list[int]:
    rows = outputs[0].numel // max(outputs[0].shape[call["dim"]], 1)
    return [outputs[0].numel, rows, 16, *perhaps(copies(call.inputs))]
