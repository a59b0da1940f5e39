"""The costs of the operators that normalisations are differentiated into."""

from __future__ import annotations

import math

import torch

from snugfit._graph.infer import infer
from snugfit._graph.layouts import HALF, is_channels_last, is_dense_channels_last
from snugfit._graph.values import dense_strides, is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels._channel_norms import widens_to_sum
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.seconds import Rates
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, WORK, Outputs
from snugfit_meta_prop._cost.temporaries import usual_temporaries
from snugfit_meta_prop._operators import entry, operators

aten, ours = torch.ops.aten, torch.ops.snugfit
_IN_TWO_PASSES = [
    ours.norm_moments.default,
    ours.normalise.default,
    ours.norm_sums.default,
    ours.norm_input_gradient.default,
]
_ROW_GRADIENTS = operators("native_layer_norm_backward.default _fused_rms_norm_backward.default")
_CHANNEL_GRADIENTS = operators("native_batch_norm_backward.default native_group_norm_backward.default")
# CUDA's channels-last reductions meet in a buffer with a few values a channel for each of up to 128 blocks.
_STAGED_VALUES = 4 * 128
# cuDNN's batch norm does not say what it will take for channels-last images. The most seen was 0.2 MiB.
CUDNN_NORM_BYTES = 4 << 20


def _wide(tensor: TensorMetadata) -> int:
    return max(tensor.dtype.itemsize, 4)


def channel_staging(source: TensorMetadata, channels: int) -> list[int]:
    """The partial totals of a reduction to channels."""
    if source.device.type == "cpu":
        return [2 * torch.get_num_threads() * channels * _wide(source)]
    return [_STAGED_VALUES * channels * _wide(source)] * (source.stride[1] == 1 or source.numel == channels)


@entry(TEMPORARIES, "native_layer_norm.default _fused_rms_norm.default")
def _rows(call: OpCall, outputs: Outputs) -> list[int]:
    return copies(call.inputs)


@entry(TEMPORARIES, _ROW_GRADIENTS)
def _row_gradients(call: OpCall, outputs: Outputs) -> list[int]:
    source, width = call["input"], math.prod(call["normalized_shape"])
    # Each thread has its own totals; on CUDA, each block of at least 32 rows may, where rows are many.
    rows = source.numel // max(width, 1)
    cuda = min(rows // 32, 1 << 15, (1 << 20) // max(width, 1)) + 1
    totals = 2 * width * _wide(source) * (torch.get_num_threads() if source.device.type == "cpu" else cuda)
    return [*copies(call.inputs), *perhaps([totals // 2, totals // 2, 1024]) * any(call["output_mask"][1:])]


@entry(TEMPORARIES, [aten.native_batch_norm.default, *_CHANNEL_GRADIENTS, aten.native_group_norm.default])
def _channels(call: OpCall, outputs: Outputs) -> list[int]:
    source, grouped = call["input"], "group" in call.op.name()
    channels, last = source.shape[1] * (source.shape[0] if grouped else 1), is_channels_last(source)
    images = [each for each in call.inputs[:2] if each.shape == source.shape]
    sizes = [each.nbytes for each in images if not (is_dense_channels_last if last else is_contiguous)(each)]
    if call.op is aten.native_batch_norm.default and sizes:
        sizes = [source.numel * _wide(source)]
    if source.device.type == "cuda":
        sizes += [CUDNN_NORM_BYTES] * (last and not grouped)
        if call.op is aten.native_batch_norm.default and not is_contiguous(source):  # It calls `var_mean`.
            moments = OpCall(aten.var_mean.correction, (source, [0, *range(2, source.ndim)]))
            sizes += usual_temporaries(moments, infer(moments).output)
    elif call.op in _CHANNEL_GRADIENTS and not grouped:
        # With any other layout it goes element by element, and widens half precision first.
        sizes = [source.numel * _wide(source)] * (3 * (source.dtype in HALF) * bool(sizes))
        sizes += [source.nbytes] * call["output_mask"][0]  # It allocates the input's gradient twice.
    return perhaps([*sizes, *channel_staging(source, channels), *[channels * _wide(source)] * 10])


def _is_per_sample(call: OpCall) -> bool:
    named = call.named()
    return bool(named["mean"].ndim == 2 if "mean" in named else named["groups"] is not None)


def _works_channels_last(call: OpCall) -> bool:
    source: TensorMetadata = call["source"]
    last = source.ndim in (4, 5) and source.stride[1] == 1 < source.shape[1] <= source.stride[-1]
    return last and not (_is_per_sample(call) and source.shape[0] > 1)


def _sums_widely(call: OpCall) -> bool:
    source, last = call["source"], _works_channels_last(call)
    return call.op is ours.norm_sums.default and widens_to_sum(source.dtype, last, source.device.type)


def _summing(source: TensorMetadata, per_sample: bool) -> list[int]:
    """What it takes to sum a contiguous float32 image to its channels."""
    shape = (*source.shape, 1)
    products = source._replace(shape=shape, stride=dense_strides(shape), dtype=torch.float32)
    call = OpCall(aten.sum.dim_IntList, (products, [*[0] * (not per_sample), *range(2, len(shape))]))
    return usual_temporaries(call, [infer(call).output])


@entry(TEMPORARIES, _IN_TWO_PASSES)
def _two_passes(call: OpCall, outputs: Outputs) -> list[int]:
    named = call.named()
    source, gradient = named["source"], named.get("gradient")
    samples, wide = source.shape[0] if _is_per_sample(call) else 1, source.numel * _wide(source)
    as_it_is = is_dense_channels_last if _works_channels_last(call) else is_contiguous
    vectors = [samples * source.shape[1] * _wide(source)] * 10
    if _sums_widely(call):
        return [wide, *vectors, *_summing(source, _is_per_sample(call))]
    if call.op is not ours.norm_input_gradient.default:
        sizes = [each.nbytes for each in (source, gradient) if each and not as_it_is(each)]
        reduces = call.op is not ours.normalise.default
        return [*sizes, *vectors, *channel_staging(source, samples * source.shape[1]) * reduces]
    if source.dtype not in HALF:
        return [source.nbytes] * (not as_it_is(source)) + vectors
    # The result is worked out in float32, beside a float32 copy of one image; it is narrowed last.
    return [wide, wide - source.nbytes, *vectors]


@entry(FLOPS, [*_IN_TWO_PASSES, *_ROW_GRADIENTS, *_CHANNEL_GRADIENTS])
@entry(FLOPS, "native_layer_norm.default _fused_rms_norm.default native_group_norm.default")
@entry(FLOPS, "native_batch_norm.default")
def _flops(call: OpCall, output: TensorMetadata) -> int:
    return 5 * call.inputs[0].numel


@entry(WORK, _IN_TWO_PASSES)
def _two_pass_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """Each launches several small kernels, and the reductions read their images twice or slowly."""
    if _sums_widely(call):  # Five passes move 30 bytes for each 4 of the two images.
        return max(7.5 * moving, 10 * rates.launch_seconds)
    launches = 10 if call.op is ours.norm_input_gradient.default else 4
    return max(2 * moving, launches * rates.launch_seconds)


@entry(WORK, [*operators("native_layer_norm.default _fused_rms_norm.default"), *_ROW_GRADIENTS])
def _row_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return WORK[aten.layer_norm.default](call, call["input"], rates, flops, moving)
