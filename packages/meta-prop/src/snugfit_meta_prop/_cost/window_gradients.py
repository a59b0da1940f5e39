"""The costs of the gradients of convolution, pooling, padding and upsampling."""

from __future__ import annotations

import math
from typing import Any

import torch

from snugfit._graph.infer import infer, meta_arguments, plain_dispatch, storage_id
from snugfit._graph.layouts import HALF, channels_last_strides, is_channels_last, is_dense_channels_last
from snugfit._graph.values import dense_strides, has_strides, is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels import framed, works_channels_last
from snugfit_meta_prop._cost.products import cudnn_workspace, padded_bytes, uses_onednn
from snugfit_meta_prop._cost.seconds import Rates
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, WORK, Outputs
from snugfit_meta_prop._operators import entry

aten, ours = torch.ops.aten, torch.ops.snugfit


def _dense(tensor: TensorMetadata, channels_last: bool) -> TensorMetadata:
    return tensor._replace(stride=(channels_last_strides if channels_last else dense_strides)(tensor.shape))


def _copies(tensors: Outputs, channels_last: bool) -> list[int]:
    return [each.nbytes for each in tensors if not has_strides(each, _dense(each, channels_last).stride)]


@entry(TEMPORARIES, "convolution_backward.default")
def _convolution_backward(call: OpCall, outputs: Outputs) -> list[int]:
    named, (of_input, of_weight, of_bias) = call.named(), call["output_mask"]
    last = is_channels_last(infer(_forward(call)).output)
    gradient, image, weight = (_dense(each, last) for each in call.inputs)
    geometry = [named[name] for name in ("stride", "padding", "dilation")]
    # The input's gradient is a convolution the other way.
    reverse = (
        gradient,
        weight,
        None,
        *geometry,
        not named["transposed"],
        named["output_padding"],
        named["groups"],
    )
    sizes = TEMPORARIES[aten.convolution.default](OpCall(aten.convolution.default, reverse), [image])
    images = (image, gradient) if named["transposed"] else (gradient, image)
    stages = [
        sum(sizes or ()) * of_input,
        sum(_weight_workspace(*images, weight, named)) * (of_weight or of_bias),
    ]
    # A gradient that is not asked for may be computed all the same.
    return [*_copies(call.inputs, last), max(stages), weight.nbytes * (of_bias and not of_weight)]


def _forward(call: OpCall) -> OpCall:
    return OpCall(aten.convolution.default, (*call.inputs[1:], None, *call.args[4:10]))


def _weight_workspace(
    gradient: TensorMetadata, image: TensorMetadata, weight: TensorMetadata, named: dict[str, Any]
) -> list[int]:
    """For dense images. Each term is the most that a kernel was seen to take, but CUDA's are not measured."""
    groups, kernel, wide = named["groups"], weight.shape[2:], max(image.dtype.itemsize, 4)
    if image.device.type == "cuda":
        # Blocks that share the pixels each keep a float32 weight.
        partial = min(32 * weight.numel * wide, max(4 * weight.numel * wide, 32 << 20))
        return [*cudnn_workspace(image, weight, gradient, groups, True), partial]
    unit_steps = all(step == 1 for name in ("stride", "dilation") for step in named[name])
    columns = math.prod(weight.shape[1:]) * math.prod(gradient.shape[2:])
    if not uses_onednn(image, kernel, groups, unit_steps):
        pointwise = unit_steps and math.prod(kernel) == 1 and image.shape[2:] == gradient.shape[2:]
        unfolded = image.shape[0] * columns * image.dtype.itemsize * (not pointwise)
        return [unfolded, *[image.nbytes, gradient.nbytes, weight.nbytes] * (groups > 1)]
    threads, half = torch.get_num_threads(), image.dtype in HALF
    blocked = padded_bytes(weight, 16, (0,) if weight.shape[1] == 1 < groups else (0, 1))
    images = [padded_bytes(image, 16), padded_bytes(gradient, 16)]
    totals = blocked * (1 + threads * (2 if half else 1)) + threads * (1 << 16)
    # In half precision each thread transposes rows of both images, in pairs.
    transposed = [
        each // image.shape[0] * min(threads, 2 * image.shape[0]) * 5 // 4 for each in images
    ] * half
    return [totals, *images * (not is_channels_last(image)), *transposed]


@entry(TEMPORARIES, [ours.convolution_weight_gradient.default])
def _weight_gradient(call: OpCall, outputs: Outputs) -> list[int]:
    gradient, source, weight = call.inputs
    with plain_dispatch():
        arguments = meta_arguments(call)[0]
        frame = framed(*arguments[:-1])[0]
        padded = [frame.nbytes] * (storage_id(frame) != storage_id(arguments[1]))
        last = works_channels_last(frame, arguments[2])
    image = TensorMetadata.of(frame)._replace(device=source.device)
    workspace = _weight_workspace(_dense(gradient, last), _dense(image, last), weight, call.named())
    return [*padded, *_copies([gradient, image, weight], last), *workspace]


@entry(FLOPS, [ours.convolution_weight_gradient.default])
def _weight_flops(call: OpCall, output: TensorMetadata) -> int:
    return 2 * call.inputs[0].numel * math.prod(output.shape[1:])


@entry(FLOPS, "convolution_backward.default")
def _backward_flops(call: OpCall, output: TensorMetadata) -> int:
    gradient, image, weight = call.inputs
    each = 2 * (image if call["transposed"] else gradient).numel * math.prod(weight.shape[1:])
    return each * int(sum(call["output_mask"][:2]))


@entry(WORK, [ours.convolution_weight_gradient.default, aten.convolution_backward.default])
def _convolution_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    gradient, image, weight = call.inputs
    forward = OpCall(aten.convolution.default, (image, weight))
    return max(
        WORK[aten.convolution.default](forward, gradient, rates, flops, moving), 3 * rates.launch_seconds
    )


def _as_it_is(image: TensorMetadata, like: TensorMetadata) -> bool:
    return is_dense_channels_last(image) if is_channels_last(like) else is_contiguous(image)


@entry(TEMPORARIES, [ours.max_pool_gradient.default])
def _max_pool(call: OpCall, outputs: Outputs) -> list[int]:
    """The indices; and the maxima, or later a copy of the gradient, or two if it is padded."""
    (gradient, source), output = call.inputs, outputs[0]
    pool = getattr(aten, f"max_pool{source.ndim - 2}d").default
    pooled = infer(OpCall(pool, call.args[1:], call.kwargs)).output
    copied = 2 if pooled.shape != gradient.shape else not _as_it_is(gradient, output)
    later = max(copied * pooled.nbytes, pooled.nbytes - output.nbytes)
    per_channel = 16 * source.shape[1] * torch.get_num_threads()
    return [8 * pooled.numel, later, per_channel, *[source.nbytes] * (not _as_it_is(source, output))]


@entry(TEMPORARIES, [ours.avg_pool_gradient.default, ours.pad_gradient.default])
def _with_unread_input(call: OpCall, outputs: Outputs) -> list[int]:
    """Torch's kernel wants a tensor like the result, and in 3-D it has only channels first."""
    gradient, output = call.inputs[0], outputs[0]
    turned = [gradient.nbytes, output.nbytes] * (is_channels_last(output) and output.ndim == 5)
    return [output.nbytes, *[gradient.nbytes] * (not _as_it_is(gradient, output)), *turned]


@entry(TEMPORARIES, "max_pool2d_with_indices.default max_pool3d_with_indices.default")
@entry(TEMPORARIES, "max_pool2d_with_indices_backward.default max_pool3d_with_indices_backward.default")
@entry(TEMPORARIES, "avg_pool2d_backward.default _adaptive_avg_pool2d_backward.default")
@entry(TEMPORARIES, "reflection_pad1d_backward.default replication_pad1d_backward.default")
def _pooling(call: OpCall, outputs: Outputs) -> list[int]:
    per_channel = 16 * outputs[0].shape[1] * torch.get_num_threads()
    return [per_channel, *(each.nbytes for each in call.inputs if not _as_it_is(each, outputs[0]))]


@entry(TEMPORARIES, "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward")
@entry(TEMPORARIES, "_upsample_nearest_exact2d_backward upsample_linear1d_backward")
@entry(TEMPORARIES, "upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward")
def _upsample_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """Some kernels have only channels first. CUDA's interpolations may take a slower, deterministic way."""
    gradient, output = call.inputs[0], outputs[0]
    nearest = "nearest" in call.op.name()
    if output.device.type == "cuda" and not nearest and torch.are_deterministic_algorithms_enabled():
        return [4 * gradient.numel] * 6
    direct = is_contiguous(gradient) or (nearest and gradient.ndim == 4 and is_dense_channels_last(gradient))
    return [] if direct else [gradient.nbytes, output.nbytes]
