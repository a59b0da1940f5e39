"""The costs of the gradients of convolution, pooling, padding and upsampling."""

from __future__ import annotations

import math
from itertools import compress
from typing import Any

import torch

from snugfit._graph.infer import infer, meta_arguments, plain_dispatch, storage_id
from snugfit._graph.layouts import (
    channels_last_strides,
    convolves_channels_last,
    is_channels_last,
    is_dense_channels_last,
    uses_cudnn,
    uses_onednn,
)
from snugfit._graph.values import dense_strides, has_strides, is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels._windows import averages_channels_last, framed, is_thin_volume, works_channels_last
from snugfit_meta_prop._cost.copies import perhaps
from snugfit_meta_prop._cost.cuda_convolutions import cuda_workspace, has_depthwise_kernel
from snugfit_meta_prop._cost.cudnn import Product
from snugfit_meta_prop._cost.onednn import (
    onednn_weight_workspace,
    onednn_workspace,
    padded_bytes,
    unfolded_elements,
)
from snugfit_meta_prop._cost.seconds import Rates
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, WORK, Outputs, Perhaps
from snugfit_meta_prop._cost.temporaries import usual_temporaries
from snugfit_meta_prop._operators import entry

aten, ours = torch.ops.aten, torch.ops.snugfit


def _dense(tensor: TensorMetadata, channels_last: bool) -> TensorMetadata:
    return tensor._replace(stride=(channels_last_strides if channels_last else dense_strides)(tensor.shape))


def _copies(tensors: Outputs, channels_last: bool) -> list[int]:
    return [each.nbytes for each in tensors if not has_strides(each, _dense(each, channels_last).stride)]


@entry(TEMPORARIES, "convolution_backward.default")
def _convolution_backward(call: OpCall, outputs: Outputs) -> list[int]:
    named, (of_input, of_weight, of_bias) = call.named(), call["output_mask"]
    last = convolves_channels_last(call["input"], call["weight"], named)
    gradient, image, weight = (_dense(each, last) for each in call.inputs)
    onednn = uses_onednn(image, weight.shape[2:], named)
    images = (image, gradient) if named["transposed"] else (gradient, image)
    if image.device.type == "cuda":
        products = Product.OUTPUT if named["transposed"] else Product.IMAGE_GRADIENT, Product.WEIGHT_GRADIENT
        stages = [
            cuda_workspace(product, (images[1], weight, images[0]), named, last)
            for product in compress(products, (of_input, of_weight))
        ]
        by_cudnn = uses_cudnn(image) and not has_depthwise_kernel(image, named, last)
        # cuDNN reads the image only for the weight's gradient.
        read = compress(call.inputs, (True, of_weight or not by_cudnn, True))
        copied = _copies(list(read), last)
        # Without it, a volume with the channels last was seen to be copied twice.
        again = perhaps(copied) * (image.ndim == 5 and not uses_cudnn(image))
        during = [
            *(perhaps(copied) if named["transposed"] else copied),
            *again,
            *max(stages, key=sum, default=[]),
        ]
        return max(during, _bias_workspace(call.inputs[0]) * of_bias, key=sum)
    sizes = (
        sum(_input_workspace(gradient, image, weight, named, onednn)) * of_input,
        sum(_weight_workspace(*images, weight, named, onednn)) * (of_weight or of_bias),
    )
    # The bias's gradient brings the weight's with it.
    copied = _copies(call.inputs, last)
    return [
        *(perhaps(copied) if named["transposed"] else copied),
        Perhaps(max(sizes)),
        weight.nbytes * (of_bias and not of_weight),
    ]


def _bias_workspace(gradient: TensorMetadata) -> list[int]:
    total = OpCall(aten.sum.dim_IntList, (gradient, [0, *range(2, gradient.ndim)]))
    return usual_temporaries(total, [infer(total).output])


def _input_workspace(
    gradient: TensorMetadata,
    image: TensorMetadata,
    weight: TensorMetadata,
    named: dict[str, Any],
    onednn: bool,
) -> list[int]:
    """The input's gradient is a convolution the other way. With no stride it takes what a plain one does."""
    transposed, groups = named["transposed"], named["groups"]
    small, large = (image, gradient) if transposed else (gradient, image)
    if not onednn:
        return _unfolded(small, large, weight, named, always=transposed or image.ndim == 5)
    spreads = max(named["stride"]) > 1 and not transposed
    columns = unfolded_elements(small, weight)
    if groups == 1 and not (transposed or spreads):
        weight = weight._replace(shape=(weight.shape[1], weight.shape[0], *weight.shape[2:]))
        columns = max(columns, unfolded_elements(small, weight))  # Either side may be the one repacked.
    sizes = onednn_workspace(gradient, weight, image, named, spreads, columns, backward=not transposed)
    return [weight.nbytes, *sizes, *[padded_bytes(gradient, 16)] * (transposed and image.shape[1] < 16)]


def _unfolded(
    gradient: TensorMetadata,
    image: TensorMetadata,
    weight: TensorMetadata,
    named: dict[str, Any],
    always: bool,
) -> list[int]:
    """What torch's own CPU kernels take. Groups run one by one, on copies."""
    as_it_is = (
        math.prod(weight.shape[2:]) == 1 == max(named["dilation"]) and image.shape[2:] == gradient.shape[2:]
    )
    columns = (
        image.shape[0] * unfolded_elements(gradient, weight) * image.dtype.itemsize * (always or not as_it_is)
    )
    grouped, volume = named["groups"] > 1, image.ndim == 5
    copied = [image.nbytes, gradient.nbytes, weight.nbytes] * (grouped + (volume and is_channels_last(image)))
    return [columns * (1 + (grouped and volume)), *copied, image.nbytes // image.shape[1]]


def _weight_workspace(
    gradient: TensorMetadata,
    image: TensorMetadata,
    weight: TensorMetadata,
    named: dict[str, Any],
    onednn: bool,
) -> list[int]:
    """For dense images on the CPU. Each term is the most that a kernel was seen to take."""
    if onednn:
        return onednn_weight_workspace(gradient, image, weight, named)
    return _unfolded(gradient, image, weight, named, always=bool(named.get("transposed")))


@entry(TEMPORARIES, [ours.convolution_weight_gradient.default])
def _weight_gradient(call: OpCall, outputs: Outputs) -> list[int]:
    gradient, source, weight = call.inputs
    with plain_dispatch():
        arguments = meta_arguments(call)[0]
        frame, padding = framed(*arguments[:-1])
        padded = [frame.nbytes] * (storage_id(frame) != storage_id(arguments[1]))
        last = works_channels_last(frame, arguments[2], call["groups"], source.device.type)
        thin = not last and is_thin_volume(frame, arguments[2], source.device.type)
    image = TensorMetadata.of(frame)._replace(device=source.device)
    if source.device.type == "cuda":
        geometry = {**call.named(), "padding": padding}
        by_channels = last and uses_cudnn(image)
        during = cuda_workspace(Product.WEIGHT_GRADIENT, (image, weight, gradient), geometry, by_channels)
        # Without cuDNN, torch turns the operands back.
        during += [each.nbytes for each in call.inputs] * (last != by_channels)
        turned = [weight.nbytes] * (by_channels != is_channels_last(weight))
        return [*padded, *_copies([gradient, image, weight], last), *max(during, turned, key=sum)]
    onednn = thin or uses_onednn(image, weight.shape[2:], call.named())
    workspace = _weight_workspace(_dense(gradient, last), _dense(image, last), weight, call.named(), onednn)
    # The result is turned into the weight's layout, once the rest is freed.
    working = sum([image.nbytes * thin, *workspace])
    copied = _copies([gradient, image, weight], last)
    return [*padded, *copied, Perhaps(max(working, weight.nbytes * (last != is_channels_last(weight))))]


@entry(TEMPORARIES, [ours.slab_convolution.default])
def _slab_convolution(call: OpCall, outputs: Outputs) -> list[int]:
    (image, weight), output = call.inputs[:2], outputs[0]
    workspace = onednn_workspace(
        image, weight, output, call.named(), False, unfolded_elements(output, weight)
    )
    return [*_copies([image, weight], is_channels_last(output)), *perhaps(workspace)]


@entry(FLOPS, [ours.slab_convolution.default])
def _slab_flops(call: OpCall, output: TensorMetadata) -> int:
    return FLOPS[aten.conv3d.default](call, output)


@entry(WORK, [ours.slab_convolution.default])
def _slab_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return WORK[aten.conv3d.default](call, output, rates, flops, moving)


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
    """Torch's kernel wants a tensor like the result, and may need the channels first."""
    gradient, output = call.inputs[0], outputs[0]
    as_it_lies = "pad" in call.named() or averages_channels_last(call["padding"], output.device.type)
    turned = [gradient.nbytes, output.nbytes] * (is_channels_last(output) and not as_it_lies)
    return [output.nbytes, *[gradient.nbytes] * (not _as_it_is(gradient, output)), *turned]


@entry(TEMPORARIES, "max_pool2d_with_indices.default max_pool3d_with_indices.default")
@entry(TEMPORARIES, "max_pool2d_with_indices_backward.default max_pool3d_with_indices_backward.default")
@entry(TEMPORARIES, "avg_pool2d_backward.default _adaptive_avg_pool2d_backward.default")
@entry(TEMPORARIES, "reflection_pad1d_backward.default replication_pad1d_backward.default")
def _pooling(call: OpCall, outputs: Outputs) -> list[int]:
    output, is_backward = outputs[0], "backward" in call.op.name()
    sizes = [16 * output.shape[1] * torch.get_num_threads()] * (
        output.device.type == "cpu" and output.ndim > 3
    )
    copied = [each.nbytes for each in call.inputs if not _as_it_is(each, output)]
    if not is_backward:
        return [*perhaps(sizes), *copied]
    # A gradient and a result that lie in different ways may both be turned.
    turned = is_channels_last(output) and output.device.type == "cpu"
    return perhaps([*sizes, *copied, *[output.nbytes, 8 * call.inputs[0].numel] * turned])


@entry(TEMPORARIES, "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward")
@entry(TEMPORARIES, "_upsample_nearest_exact2d_backward upsample_linear1d_backward")
@entry(TEMPORARIES, "upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward")
def _upsample_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """Some kernels have only channels first. CUDA's interpolations may take a slower, deterministic way."""
    gradient, output = call.inputs[0], outputs[0]
    nearest = "nearest" in call.op.name()
    if output.device.type == "cuda" and not nearest and torch.are_deterministic_algorithms_enabled():
        return perhaps([4 * gradient.numel] * 6)
    direct = is_contiguous(gradient) or (nearest and gradient.ndim == 4 and is_dense_channels_last(gradient))
    return [] if direct else perhaps([gradient.nbytes, output.nbytes])
