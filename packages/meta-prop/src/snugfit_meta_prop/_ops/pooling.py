"""Pooling and padding, and their gradients. Each output reads a window of the input."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from snugfit.internal.layouts import is_channels_last, is_contiguous, is_dense_channels_last
from snugfit.internal.operators import infer
from snugfit.plugin import Along, Axis, OpCall, TensorMetadata
from snugfit_kernels.internal import averages_channels_last
from snugfit_meta_prop._tables.axes import first_input, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Outputs, copies, perhaps
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative, is_plain
from snugfit_meta_prop._tables.operators import entry
from snugfit_meta_prop._tables.windows import for_dim, for_each_dim, steps, with_batch

aten, ours = torch.ops.aten, torch.ops.snugfit


@rule([ours.max_pool_gradient.default, ours.avg_pool_gradient.default])
def _pool_gradient_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """A slab holds the whole of every window that overlaps its piece."""
    named, others = call.named(), len(call.inputs) - 1
    for dim in range(2):
        yield Axis(output.shape[dim], [Along(dim)] * len(call.inputs), Along(dim))
    for at, (stride, padding) in enumerate(zip(named["stride"], named["padding"], strict=True)):
        dim, place = at + 2, Along(at + 2, inner=stride)
        reach = (named["dilation"][at] if "dilation" in named else 1) * (named["kernel_size"][at] - 1)
        # Where there is padding or a ragged end, a slab must still hold one whole window.
        ragged = padding or named["ceil_mode"] or reach != stride - 1
        before = steps(reach + 1 + padding, stride) if ragged else 0
        after = steps(reach + 1, stride) + bool(padding) if ragged else 0
        size = min(call.inputs[0].shape[dim], steps(output.shape[dim], stride))
        yield Axis(size, [Along(dim), *[place] * others], place, halo=(before, after))


@rule([ours.pad_gradient.default])
def _pad_gradient_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """A slab is taken for a padded image, so its result is shorter, and wrong near each end."""
    for dim, size in enumerate(output.shape):
        at = 2 * (output.ndim - 1 - dim)
        left, right = call["pad"][at : at + 2] or (0, 0)
        if min(left, right) >= 0:
            widest = max(left, right) + 1
            halo = (widest, left + right + widest) if left or right else None
            yield Axis(size, [Along(dim)], Along(dim), halo=halo)


def _spatial_rank(call: OpCall) -> int:
    """The 2 of `max_pool2d`."""
    return int(call.op.overloadpacket.__name__[-2])


@rule("max_pool1d.default max_pool2d.default max_pool3d.default avg_pool1d.default avg_pool2d.default")
@rule("avg_pool3d.default")
def _pool_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    named, first = call.named(), output.ndim - _spatial_rank(call)
    yield from first_input(call, output, range(first))
    for at, dim in enumerate(range(first, output.ndim)):
        stride = for_dim(named["stride"] or named["kernel_size"], at)
        padding = for_dim(named["padding"], at)
        reach = for_dim(named.get("dilation", 1), at) * (for_dim(named["kernel_size"], at) - 1)
        # Where there is padding or a ragged end, a slab must still hold one whole window.
        before = steps(reach + 1, stride) if padding or named["ceil_mode"] else 0
        halo = before, steps(reach - stride + 1, stride)
        yield Axis(output.shape[dim], [Along(dim, inner=stride)], Along(dim), halo=halo)


@rule("adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default")
def _adaptive_pool_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - _spatial_rank(call)))


@rule("pad.default constant_pad_nd.default")
def _pad_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    widths, mode = call["pad"], call.named().get("mode", "constant")
    for dim, size in enumerate(output.shape):
        at = 2 * (output.ndim - 1 - dim)
        left, right = widths[at : at + 2] or (0, 0)
        if left == right == 0:
            yield Axis(size, [Along(dim)], Along(dim))
        elif mode != "circular" and min(left, right) >= 0 and call.inputs[0].numel:
            mirrored = max(left, right) * (mode == "reflect")
            yield Axis(size, [Along(dim)], Along(dim), halo=(left + right + mirrored, mirrored))


@entry(TEMPORARIES, "max_pool1d max_pool2d max_pool3d")
def _max_pool_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU's kernel for one dimension makes no indices, unless a gradient is wanted."""
    on_cpu, sizes = outputs[0].device.type == "cpu", [8 * outputs[0].numel, *image_copies(call, outputs)]
    per_channel = [16 * call.inputs[0].shape[1] * torch.get_num_threads()] * on_cpu
    return [*perhaps(per_channel), *(perhaps(sizes) if "1d" in call.op.name() else sizes)]


@entry(TEMPORARIES, "avg_pool2d avg_pool3d reflection_pad2d")
def image_copies(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [] if is_dense_channels_last(source) and is_channels_last(outputs[0]) else copies([source])


@entry(TEMPORARIES, "_adaptive_avg_pool2d replication_pad2d")
def _reads_some_strides_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    sizes = image_copies(call, outputs)
    return sizes if outputs[0].device.type == "cpu" else perhaps(sizes)


def _as_it_is(image: TensorMetadata, like: TensorMetadata) -> bool:
    return is_dense_channels_last(image) if is_channels_last(like) else is_contiguous(image)


@entry(TEMPORARIES, [ours.max_pool_gradient.default])
def _max_pool_gradient_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The indices; and the maxima, or later a copy of the gradient, or two if it is padded."""
    (gradient, source), output = call.inputs, outputs[0]
    pool = getattr(aten, f"max_pool{source.ndim - 2}d").default
    pooled = infer(OpCall(pool, call.args[1:], call.kwargs)).output
    copied = 2 if pooled.shape != gradient.shape else not _as_it_is(gradient, output)
    later = max(copied * pooled.nbytes, pooled.nbytes - output.nbytes)
    per_channel = 16 * source.shape[1] * torch.get_num_threads()
    return [8 * pooled.numel, later, per_channel, *[source.nbytes] * (not _as_it_is(source, output))]


@entry(TEMPORARIES, [ours.avg_pool_gradient.default, ours.pad_gradient.default])
def _with_unread_input_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Torch's kernel wants a tensor like the result, and may need the channels first."""
    gradient, output = call.inputs[0], outputs[0]
    as_it_lies = "pad" in call.named() or averages_channels_last(call["padding"], output.device.type)
    turned = [gradient.nbytes, output.nbytes] * (is_channels_last(output) and not as_it_lies)
    return [output.nbytes, *[gradient.nbytes] * (not _as_it_is(gradient, output)), *turned]


@entry(TEMPORARIES, "max_pool2d_with_indices.default max_pool3d_with_indices.default")
@entry(TEMPORARIES, "max_pool2d_with_indices_backward.default max_pool3d_with_indices_backward.default")
@entry(TEMPORARIES, "avg_pool2d_backward.default _adaptive_avg_pool2d_backward.default")
@entry(TEMPORARIES, "reflection_pad1d_backward.default replication_pad1d_backward.default")
def _pooling_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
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


@derivative("max_pool1d.default max_pool2d.default max_pool3d.default")
@derivative("avg_pool1d.default avg_pool2d.default avg_pool3d.default")
def _pool_derivative(site: Site) -> Linearised | None:
    if site.form is Form.EAGER or not is_plain(site):
        return None
    emit, named, shape = site.emit, site.named, site.call.inputs[0].shape
    rank = _spatial_rank(site.call)
    flat = rank == 1  # Torch pools a line as an image of one row.

    def sizes(values: int | Sequence[int], neutral: int = 1) -> list[int]:
        return [neutral] * flat + for_each_dim(values, rank)

    def as_images(node: fx.Node | None) -> fx.Node:
        batch = with_batch(emit, node, rank)
        own = emit.value(batch).shape
        return emit.reshape(batch, [*own[:2], *[1] * flat, *own[2:]])

    kernel, stride = sizes(named["kernel_size"]), sizes(named["stride"] or named["kernel_size"])
    window = kernel, stride, sizes(named["padding"], 0)

    def pull_back(gradients: Gradients) -> Gradients:
        gradient = as_images(gradients[0])
        if "dilation" in named:
            options = sizes(named["dilation"]), named["ceil_mode"]
            found = emit(
                ours.max_pool_gradient.default, gradient, as_images(named["self"]), *window, *options
            )
        else:
            lengths = zip(sizes(shape[-rank:]), emit.value(gradient).shape[2:], stride, strict=True)
            spare = [size - count * step for size, count, step in lengths]
            divisor = named["ceil_mode"], named["count_include_pad"], named.get("divisor_override")
            found = emit(ours.avg_pool_gradient.default, gradient, spare, *window, *divisor)
        return [emit.reshape(found, shape)]

    return Linearised(site.forward(), pull_back)


@derivative("adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default")
def _global_pool_derivative(site: Site) -> Linearised | None:
    """A mean of each whole image, whose gradient is a view."""
    emit, shape = site.emit, site.call.inputs[0].shape
    rank = _spatial_rank(site.call)
    if (
        site.form is Form.EAGER
        or not is_plain(site)
        or set(for_each_dim(site.named["output_size"], rank)) != {1}
    ):
        return None

    def pull_back(gradients: Gradients) -> Gradients:
        share = emit(aten.div.Tensor, gradients[0], math.prod(shape[-rank:]))
        return [emit(aten.expand.default, share, list(shape))]

    return Linearised(site.forward(), pull_back)


@derivative("pad.default")
def _pad_derivative(site: Site) -> Linearised | None:
    widths, mode = list(site.named["pad"]), site.named["mode"]
    if site.form is Form.EAGER or not is_plain(site) or mode not in ("reflect", "replicate"):
        return None

    def pull_back(gradients: Gradients) -> Gradients:
        return [site.emit(ours.pad_gradient.default, gradients[0], widths, mode == "reflect")]

    return Linearised(site.forward(), pull_back)
