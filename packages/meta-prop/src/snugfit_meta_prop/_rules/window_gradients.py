"""The gradients of windowed operators. As in the forward pass, a piece runs on a slab with a halo."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._rules.norm_gradients import summed
from snugfit_meta_prop._rules.table import Apply, again, aten, first_input, rule
from snugfit_meta_prop._rules.windows import convolution, exact_factors, steps

ours = torch.ops.snugfit


def _with(values: list[Any], at: int, value: Any) -> list[Any]:
    return [*values[:at], value, *values[at + 1 :]]


@rule([ours.slab_convolution.default])
def _slab_convolution(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return convolution(call, output)


@rule([ours.convolution_weight_gradient.default])
def _weight_gradient(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    (gradient, source, weight), groups = call.inputs, call["groups"]

    def fewer_groups(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, groups=part.stop - part.start)

    if groups == 1:
        yield Axis(weight.shape[0], [Along(1), None, Along(0)], Along(0))
        yield Axis(weight.shape[1], [None, Along(1), Along(1)], Along(1))
    else:
        filters = Along(0, inner=weight.shape[0] // groups)
        inputs = [filters._replace(dim=1), Along(1, inner=weight.shape[1]), filters]
        yield Axis(groups, inputs, filters, fewer_groups)
    yield summed(call, source.shape[0], [Along(0), Along(0), None])
    for at, (stride, padding) in enumerate(zip(call["stride"], call["padding"], strict=True)):
        dim, reach = at + 2, call["dilation"][at] * (weight.shape[at + 2] - 1)
        if 0 <= padding <= reach:
            halo = steps(padding, stride), steps(reach - padding - stride + 1, stride)
            size, places = gradient.shape[dim], [Along(dim), Along(dim, inner=stride), None]
            yield summed(call, size, places, _own_windows(call, at), halo)


def _own_windows(call: OpCall, at: int) -> Apply:
    """The windows in a slab's halo belong to other pieces, and must not be counted twice."""

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        end = part.stop - part.start - part.after
        own = emit(aten.slice.Tensor, named["gradient"], at + 2, part.before, end)
        padding = _with(named["padding"], at, named["padding"][at] - part.before * named["stride"][at])
        return again(emit, call.op, named, gradient=own, padding=padding)

    return apply


@rule([ours.max_pool_gradient.default, ours.avg_pool_gradient.default])
def _pool_gradient(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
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
def _pad_gradient(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """A slab is taken for a padded image, so its result is shorter, and wrong near each end."""
    for dim, size in enumerate(output.shape):
        at = 2 * (output.ndim - 1 - dim)
        left, right = call["pad"][at : at + 2] or (0, 0)
        if min(left, right) >= 0:
            widest = max(left, right) + 1
            halo = (widest, left + right + widest) if left or right else None
            yield Axis(size, [Along(dim)], Along(dim), halo=halo)


@rule("upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward")
@rule("_upsample_nearest_exact2d_backward upsample_linear1d_backward upsample_bilinear2d_backward")
@rule("upsample_trilinear3d_backward upsample_bicubic2d_backward")
def _upsample_backward(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def resized(dim: int, factor: int) -> Apply:
        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            length, scaled = part.stop - part.start, named["output_size"]
            scaled = _with(scaled, dim - 2, length * factor) if dim >= 2 else scaled
            return again(
                emit, call.op, named, input_size=_with(named["input_size"], dim, length), output_size=scaled
            )

        return apply

    for dim in range(2):
        yield Axis(output.shape[dim], [Along(dim)], Along(dim), resized(dim, 1))
    for dim, factor, halo in exact_factors(call, output, call.inputs[0]):
        yield Axis(output.shape[dim], [Along(dim, inner=factor)], Along(dim), resized(dim, factor), halo=halo)


@rule("pixel_unshuffle.default")
def _pixel_unshuffle(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    factor, channel = call["downscale_factor"], output.ndim - 3
    yield from first_input(call, output, range(channel))
    yield Axis(call.inputs[0].shape[channel], [Along(channel)], Along(channel, inner=factor**2))
    for dim in (channel + 1, channel + 2):
        yield Axis(output.shape[dim], [Along(dim, inner=factor)], Along(dim))
