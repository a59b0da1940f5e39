"""Convolutions and their gradients. A piece runs on a slab with a halo. `libraries` has workspaces."""

import math
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import fx

from snugfit.internal.backends import CONVOLUTIONS, convolves_channels_last, uses_cudnn, uses_onednn
from snugfit.internal.calls import plain_dispatch, storage_id
from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import (
    HALF,
    channels_last_strides,
    dense_strides,
    has_strides,
    is_channels_last,
    is_contiguous,
    is_dense_channels_last,
)
from snugfit.internal.operators import Emit, infer, meta_arguments
from snugfit.internal.sizes import sizes_in
from snugfit.plugin import Along, Axis, OpCall, Part, Rates, TensorMetadata
from snugfit_kernels.internal import framed, is_thin_volume, works_channels_last
from snugfit_meta_prop._ops.libraries.cpu_convolutions import (
    cpu_input_workspace,
    cpu_output_workspace,
    cpu_weight_workspace,
)
from snugfit_meta_prop._ops.libraries.cuda_convolutions import cuda_workspace, has_depthwise_kernel
from snugfit_meta_prop._ops.libraries.cudnn import Product
from snugfit_meta_prop._ops.libraries.onednn import onednn_workspace, unfolded_elements
from snugfit_meta_prop._ops.unlisted import usual_temporaries
from snugfit_meta_prop._tables.axes import Apply, again, counting, first_input, places, rule, summed
from snugfit_meta_prop._tables.costs import (
    FLOPS,
    TEMPORARIES,
    UNEVEN,
    WORK,
    Guess,
    Outputs,
    Perhaps,
    largest,
    peak_flops,
    perhaps,
)
from snugfit_meta_prop._tables.derivatives import (
    LEARNED,
    Form,
    Gradients,
    Linearised,
    Site,
    by_name,
    derivative,
    is_plain,
    wanted_names,
)
from snugfit_meta_prop._tables.operators import entry
from snugfit_meta_prop._tables.windows import (
    Geometry,
    for_dim,
    for_each_dim,
    steps,
    with_argument,
    with_batch,
)

aten, ours = torch.ops.aten, torch.ops.snugfit


@rule([ours.convolution_weight_gradient.default])
def _weight_gradient_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    (gradient, source, weight), groups = call.inputs, call["groups"]

    if groups == 1:
        yield Axis(weight.shape[0], [Along(1), None, Along(0)], Along(0))
        yield Axis(weight.shape[1], [None, Along(1), Along(1)], Along(1))
    else:
        filters = Along(0, inner=weight.shape[0] // groups)
        inputs = [filters._replace(dim=1), Along(1, inner=weight.shape[1]), filters]
        yield Axis(groups, inputs, filters, counting(call.op, "groups"))
    yield summed(call, source.shape[0], [Along(0), Along(0), None])
    for at, (stride, padding) in enumerate(zip(call["stride"], call["padding"], strict=True)):
        dim, reach = at + 2, call["dilation"][at] * (weight.shape[at + 2] - 1)
        if 0 <= padding <= reach:
            halo = steps(padding, stride), steps(reach - padding - stride + 1, stride)
            size, places = gradient.shape[dim], [Along(dim), Along(dim, inner=stride), None]
            yield summed(call, size, places, _own_windows(call, at), halo)


@rule("convolution_backward.default")
def _backward_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Autograd's own, in a call that takes derivatives."""
    (of_input, *of_weights), size = call["output_mask"], call["input"].shape[0]
    if not of_input:
        yield summed(call, size, [Along(0), Along(0), None])
    elif not any(of_weights):
        yield Axis(size, [Along(0), Along(0), None], Along(0))


def _own_windows(call: OpCall, at: int) -> Apply:
    """The windows in a slab's halo belong to other pieces, and must not be counted twice."""

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        end = part.stop - part.start - part.after
        own = emit(aten.slice.Tensor, named["gradient"], at + 2, part.before, end)
        padding = with_argument(
            named["padding"], at, named["padding"][at] - part.before * named["stride"][at]
        )
        return again(emit, call.op, named, gradient=own, padding=padding)

    return apply


@rule(CONVOLUTIONS)
@rule([ours.slab_convolution.default])
def convolution(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    (image, weight, *bias), named = call.inputs, call.named()
    transposed = "transpose" in call.op.name() or named.get("transposed")
    channel = output.ndim - weight.ndim + 1
    yield from first_input(call, output, range(channel))
    if named["groups"] == 1:
        inputs = [None, Along(1 if transposed else 0), *[Along(0)] * len(bias)]
        yield Axis(output.shape[channel], inputs, Along(channel))
    else:
        yield _groups(call, output, channel)
    for at, kernel in enumerate(weight.shape[2:]):
        dim, stride = channel + 1 + at, for_dim(named["stride"], at)
        reach = for_dim(named["dilation"], at) * (kernel - 1)
        padding = {"same": reach // 2, "valid": 0}.get(str(named["padding"]))
        padding = for_dim(named["padding"], at) if padding is None else padding
        if padding > reach:
            continue
        if transposed:
            extra = for_dim(named["output_padding"], at)
            extra = 0 if sizes_in(extra) else extra  # That needs the widest halo.
            # The last input that a piece reads; then enough of them for the slab's result to cover the piece.
            after = max(steps(padding, stride), steps(stride + 2 * padding - reach - 1 - extra, stride))
            halo = steps(max(reach - padding, padding), stride), after
            size = min(image.shape[dim], steps(output.shape[dim], stride))
            yield Axis(size, places(call, input=Along(dim)), Along(dim, inner=stride), halo=halo)
        else:
            halo = steps(padding, stride), steps(reach - padding - stride + 1, stride)
            inputs = places(call, input=Along(dim, inner=stride))
            yield Axis(output.shape[dim], inputs, Along(dim), _by_onednn(call), halo=halo)


def _by_onednn(call: OpCall) -> Apply | None:
    """The CPU would unfold a thin slab of a float32 volume, which takes many times the time and memory."""
    image, weight = call.inputs[:2]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        sizes = ([for_dim(named[name], at) for at in range(3)] for name in ("stride", "padding", "dilation"))
        return emit(ours.slab_convolution.default, *map(named.get, LEARNED), *sizes, named["groups"])

    usable = (
        image.device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    )
    volume = image.ndim == weight.ndim == 5 and image.dtype == torch.float32 and weight.shape[2:] != (1, 1, 1)
    return apply if usable and volume and not isinstance(call["padding"], str) else None


def _groups(call: OpCall, output: TensorMetadata, channel: int) -> Axis:
    groups, (image, *weights) = call["groups"], call.inputs
    inputs = [Along(channel, inner=image.shape[channel] // groups)]
    inputs += [Along(0, inner=each.shape[0] // groups) for each in weights]
    place = Along(channel, inner=output.shape[channel] // groups)
    return Axis(groups, inputs, place, counting(call.op, "groups"))


UNEVEN.update(CONVOLUTIONS, [aten.convolution_backward.default])
UNEVEN.update([ours.convolution_weight_gradient.default, ours.slab_convolution.default])


@entry(TEMPORARIES, CONVOLUTIONS)
def _convolution_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    (image, weight), output, named = call.inputs[:2], outputs[0], call.named()
    if not (image.dtype.is_floating_point or image.dtype.is_complex):
        return [Guess(8 * math.prod(weight.shape[2:]) * max(image.numel, output.numel))]
    if image.dtype.is_complex:
        return None  # It is priced as the three real ones that it is made of.
    channels_last = is_channels_last(output)
    is_ready = is_dense_channels_last if channels_last else is_contiguous
    sizes = [image.nbytes] * (not is_ready(image))
    if image.device.type == "cuda":
        sizes += [weight.nbytes] * (not is_ready(weight))
    else:
        sizes += [weight.nbytes] * channels_last
        sizes += [weight.nbytes, Perhaps(weight.nbytes)] * (not is_contiguous(weight))
    padding, framed = _even_padding(image, weight, named)
    if framed.shape != image.shape:
        sizes = [*perhaps(sizes), framed.nbytes]
    if image.ndim < weight.ndim:
        image, framed, output = (
            t._replace(shape=(1, *t.shape), stride=(t.numel, *t.stride)) for t in (image, framed, output)
        )
    transposed = "transpose" in call.op.name() or bool(named.get("transposed"))
    if image.device.type == "cuda":
        product = Product.IMAGE_GRADIENT if transposed else Product.OUTPUT
        tensors = (output, weight, image) if transposed else (framed, weight, output)
        geometry = {**named, "padding": padding, "transposed": transposed}
        return sizes + cuda_workspace(product, tensors, geometry, channels_last)
    return [*sizes, *cpu_output_workspace((image, weight, output), named, transposed)]


def _even_padding(
    image: TensorMetadata, weight: TensorMetadata, named: dict[str, Any]
) -> tuple[list[int], TensorMetadata]:
    """The padding in numbers, and the image that it applies to: "same" may first pad one side of a copy."""
    if named["padding"] != "same":
        return [0] if named["padding"] == "valid" else named["padding"], image
    kernel = weight.shape[2:]
    dilation = list(named["dilation"]) * (len(kernel) // len(named["dilation"]))
    reach = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
    sizes = (size + far % 2 for size, far in zip(image.shape[-len(kernel) :], reach, strict=True))
    return [far // 2 for far in reach], image._replace(shape=(*image.shape[: -len(kernel)], *sizes))


@entry(FLOPS, CONVOLUTIONS)
@entry(FLOPS, [ours.slab_convolution.default])
def _convolution_flops(call: OpCall, output: TensorMetadata) -> int:
    transposed = "transpose" in call.op.name() or call.named().get("transposed")
    return 2 * (call.inputs[0] if transposed else output).numel * math.prod(call.inputs[1].shape[1:])


@entry(WORK, CONVOLUTIONS)
@entry(WORK, [ours.slab_convolution.default])
def _convolution_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    channels = call.inputs[1].shape[0]
    busy = rates.busy_share(1, output.numel // max(channels, 1), channels)
    return flops / (0.9 * peak_flops(rates, output, "convolution") * busy) + moving


def _dense(tensor: TensorMetadata, channels_last: bool) -> TensorMetadata:
    return tensor._replace(stride=(channels_last_strides if channels_last else dense_strides)(tensor.shape))


def _copies(tensors: Outputs, channels_last: bool) -> list[int]:
    return [each.nbytes for each in tensors if not has_strides(each, _dense(each, channels_last).stride)]


@entry(TEMPORARIES, "convolution_backward.default")
def _convolution_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    named, (of_input, of_weight, of_bias) = call.named(), call["output_mask"]
    last = convolves_channels_last(call["input"], call["weight"], named)
    gradient, image, weight = (_dense(each, last) for each in call.inputs)
    onednn = uses_onednn(image, weight.shape[2:], named)
    plain = (gradient, weight, image) if named["transposed"] else (image, weight, gradient)
    surely: Callable[[list[int]], list[int]] = perhaps if named["transposed"] else list
    if image.device.type == "cuda":
        products = Product.OUTPUT if named["transposed"] else Product.IMAGE_GRADIENT, Product.WEIGHT_GRADIENT
        stages = [
            cuda_workspace(product, plain, named, last)
            for product in compress(products, (of_input, of_weight))
        ]
        by_cudnn = uses_cudnn(image) and not has_depthwise_kernel(image, named, last)
        # cuDNN reads the image only for the weight's gradient.
        read = compress(call.inputs, (True, of_weight or not by_cudnn, True))
        copied = _copies(list(read), last)
        # Without it, a volume with the channels last was seen to be copied twice.
        again = perhaps(copied) * (image.ndim == 5 and not uses_cudnn(image))
        # An unread image keeps its layout. Torch gives that to the gradient, and then changes it back.
        turns = by_cudnn and last and not of_weight and not is_channels_last(call["input"])
        again += perhaps([gradient.nbytes] * 2) * (turns and not is_contiguous(call.inputs[0]))
        during = [*surely(copied), *again, *largest(stages, image.device)]
        return largest([during, _bias_workspace(call.inputs[0]) * of_bias], image.device)
    sizes = (
        sum(cpu_input_workspace((image, weight, gradient), named, onednn)) * of_input,
        sum(cpu_weight_workspace(plain, named, onednn)) * (of_weight or of_bias),
        4 * gradient.numel * (of_bias and not onednn and gradient.dtype in HALF),  # It is summed in float32.
    )
    # The bias's gradient brings the weight's with it.
    unasked = weight.nbytes * (of_bias and not of_weight)
    return [*surely(_copies(call.inputs, last)), Perhaps(max(sizes)), unasked]


def _bias_workspace(gradient: TensorMetadata) -> list[int]:
    total = OpCall(aten.sum.dim_IntList, (gradient, [0, *range(2, gradient.ndim)]))
    return usual_temporaries(total, [infer(total).output])


@entry(TEMPORARIES, [ours.convolution_weight_gradient.default])
def _weight_gradient_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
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
        return [*padded, *_copies([gradient, image, weight], last), *largest([during, turned], image.device)]
    onednn = thin or uses_onednn(image, weight.shape[2:], call.named())
    workspace = cpu_weight_workspace(
        (_dense(image, last), weight, _dense(gradient, last)), call.named(), onednn
    )
    # The result is turned into the weight's layout, once the rest is freed.
    working = sum([image.nbytes * thin, *workspace])
    copied = _copies([gradient, image, weight], last)
    return [*padded, *copied, Perhaps(max(working, weight.nbytes * (last != is_channels_last(weight))))]


@entry(TEMPORARIES, [ours.slab_convolution.default])
def _slab_convolution_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    (image, weight), output = call.inputs[:2], outputs[0]
    workspace = onednn_workspace(
        (image, weight, output), call.named(), False, unfolded_elements(output, weight)
    )
    return [*_copies([image, weight], is_channels_last(output)), *perhaps(workspace)]


@entry(FLOPS, [ours.convolution_weight_gradient.default])
def _weight_flops(call: OpCall, output: TensorMetadata) -> int:
    return 2 * call.inputs[0].numel * math.prod(output.shape[1:])


@entry(FLOPS, "convolution_backward.default")
def _backward_flops(call: OpCall, output: TensorMetadata) -> int:
    gradient, image, weight = call.inputs
    each = 2 * (image if call["transposed"] else gradient).numel * math.prod(weight.shape[1:])
    return each * int(sum(call["output_mask"][:2]))


@entry(WORK, [ours.convolution_weight_gradient.default, aten.convolution_backward.default])
def _convolution_gradient_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    gradient, image, weight = call.inputs
    forward = OpCall(aten.convolution.default, (image, weight))
    return max(_convolution_seconds(forward, gradient, rates, flops, moving), 3 * rates.launch_seconds)


@derivative(CONVOLUTIONS)
def _convolution_derivative(site: Site) -> Linearised | None:
    if site.form is Form.EAGER or not is_plain(site):
        return None
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    weight, kernel = named["weight"], site.call.inputs[1].shape[2:]
    rank, transposed = len(kernel), "transpose" in site.call.op.name() or named.get("transposed")
    dilation = for_each_dim(named["dilation"], rank)
    reach = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
    by_word = {"same": [each // 2 for each in reach], "valid": [0] * rank}
    padding = by_word.get(str(named["padding"])) or for_each_dim(named["padding"], rank)
    geometry = Geometry(for_each_dim(named["stride"], rank), padding, dilation, named["groups"])

    def pull_back(gradients: Gradients) -> Gradients:
        gradient, source = with_batch(emit, gradients[0], rank), with_batch(emit, named["input"], rank)
        found = {}
        if "bias" in wanted:
            found["bias"] = emit(aten.sum.dim_IntList, gradient, [0, *range(2, rank + 2)])
        if "weight" in wanted:
            # A transposed convolution has the same weight's gradient, with its two images exchanged.
            images = (source, gradient) if transposed else (gradient, source)
            found["weight"] = emit(ours.convolution_weight_gradient.default, *images, weight, *geometry)
        if "input" in wanted:
            spread = (
                geometry.convolve(emit, gradient, weight)
                if transposed
                else _spread(emit, gradient, source, weight, geometry, reach)
            )
            for dim, size in enumerate(emit.value(source).shape):
                if emit.value(spread).shape[dim] > size:
                    spread = emit(aten.slice.Tensor, spread, dim, 0, size)
            found["input"] = emit.reshape(spread, site.call.inputs[0].shape)
        return by_name(site, found)

    return Linearised(site.forward(), pull_back)


def _spread(
    emit: Emitter, gradient: fx.Node, source: fx.Node, weight: fx.Node, geometry: Geometry, reach: list[int]
) -> Any:
    """The input's gradient, as a transposed convolution or as a plain one with the weight mirrored.

    The second took a quarter to two thirds of the time in float32 on the CPU. On CUDA it is used only for
    depthwise weights, for which torch has a kernel that does not transpose.
    """
    image, value = emit.value(source), emit.value(weight)
    mirrored = [far - near for far, near in zip(reach, geometry.padding, strict=True)]
    depthwise = geometry.groups == value.shape[0] and value.shape[1] == 1
    faster = depthwise or (geometry.groups == 1 and image.device.type == "cpu")
    if faster and max(geometry.stride) == 1 and min(mirrored) >= 0:
        space = list(range(2, value.ndim))
        weight = emit(aten.flip.default, weight, space) if any(reach) else weight
        weight = weight if depthwise else emit.permute(weight, [1, 0, *space])
        last = is_channels_last(image) or is_channels_last(value)
        weight = emit.copy(weight, [0, *space, 1] if last else None)
        return geometry._replace(padding=mirrored).convolve(emit, gradient, weight)
    sizes = zip(image.shape[2:], emit.value(gradient).shape[2:], *geometry[:2], reach, strict=True)
    extra = [
        max(size - ((count - 1) * step - 2 * near + far + 1), 0) for size, count, step, near, far in sizes
    ]
    return geometry.convolve(emit, gradient, weight, extra)
