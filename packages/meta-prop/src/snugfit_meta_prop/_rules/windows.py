"""Convolution, pooling, padding and upsampling: each output reads a window of the input.

A piece runs the operator unchanged, padding and all, on a slab with a halo. At the tensor's true borders
that is right as it stands; at a slab's cut it is wrong only within the halo, which is thrown away.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.layouts import CONVOLUTIONS
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._rules.table import Apply, again, first_input, resizing, rule

_SLAB_CONVOLUTION = torch.ops.snugfit.slab_convolution.default


def steps(elements: int, stride: int) -> int:
    return max(-(-elements // stride), 0)


def _for_dim(values: int | Sequence[int], at: int) -> int:
    return values if isinstance(values, int) else values[at if len(values) > 1 else 0]


def _only_first(call: OpCall, place: Along) -> list[Along | None]:
    return [place, *[None] * (len(call.inputs) - 1)]


@rule(CONVOLUTIONS)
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
        dim, stride = channel + 1 + at, _for_dim(named["stride"], at)
        reach = _for_dim(named["dilation"], at) * (kernel - 1)
        padding = {"same": reach // 2, "valid": 0}.get(str(named["padding"]))
        padding = _for_dim(named["padding"], at) if padding is None else padding
        if padding > reach:
            continue
        if transposed:
            extra = _for_dim(named["output_padding"], at)
            # The last input that a piece reads; then enough of them for the slab's result to cover the piece.
            after = max(steps(padding, stride), steps(stride + 2 * padding - reach - 1 - extra, stride))
            halo = steps(max(reach - padding, padding), stride), after
            size = min(image.shape[dim], steps(output.shape[dim], stride))
            yield Axis(size, _only_first(call, Along(dim)), Along(dim, inner=stride), halo=halo)
        else:
            halo = steps(padding, stride), steps(reach - padding - stride + 1, stride)
            inputs = _only_first(call, Along(dim, inner=stride))
            yield Axis(output.shape[dim], inputs, Along(dim), _by_onednn(call), halo=halo)


def _by_onednn(call: OpCall) -> Apply | None:
    """The CPU would unfold a thin slab of a float32 volume, which takes many times the time and memory."""
    image, weight = call.inputs[:2]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        sizes = ([_for_dim(named[name], at) for at in range(3)] for name in ("stride", "padding", "dilation"))
        return emit(
            _SLAB_CONVOLUTION, named["input"], named["weight"], named["bias"], *sizes, named["groups"]
        )

    usable = (
        image.device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    )
    volume = image.ndim == weight.ndim == 5 and image.dtype == torch.float32 and weight.shape[2:] != (1, 1, 1)
    return apply if usable and volume and not isinstance(call["padding"], str) else None


def _groups(call: OpCall, output: TensorMetadata, channel: int) -> Axis:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, groups=part.stop - part.start)

    groups, (image, *weights) = call["groups"], call.inputs
    inputs = [Along(channel, inner=image.shape[channel] // groups)]
    inputs += [Along(0, inner=each.shape[0] // groups) for each in weights]
    return Axis(groups, inputs, Along(channel, inner=output.shape[channel] // groups), apply)


def _spatial_rank(call: OpCall) -> int:
    """The 2 of `max_pool2d`."""
    return int(call.op.overloadpacket.__name__[-2])


@rule("max_pool1d.default max_pool2d.default max_pool3d.default avg_pool1d.default avg_pool2d.default")
@rule("avg_pool3d.default")
def _pool(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    named, first = call.named(), output.ndim - _spatial_rank(call)
    yield from first_input(call, output, range(first))
    for at, dim in enumerate(range(first, output.ndim)):
        stride, padding = (
            _for_dim(named["stride"] or named["kernel_size"], at),
            _for_dim(named["padding"], at),
        )
        reach = _for_dim(named.get("dilation", 1), at) * (_for_dim(named["kernel_size"], at) - 1)
        # Where there is padding or a ragged end, a slab must still hold one whole window.
        before = steps(reach + 1, stride) if padding or named["ceil_mode"] else 0
        halo = before, steps(reach - stride + 1, stride)
        yield Axis(output.shape[dim], [Along(dim, inner=stride)], Along(dim), halo=halo)


@rule("im2col.default")
def _unfold(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - 2))


@rule("grid_sampler.default")
def _grid_sample(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield Axis(output.shape[0], [Along(0), Along(0)], Along(0))
    yield Axis(output.shape[1], [Along(1), None], Along(1))
    for dim in range(2, output.ndim):
        yield Axis(output.shape[dim], [None, Along(dim - 1)], Along(dim))


@rule("adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default")
def _adaptive_pool(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - _spatial_rank(call)))


@rule("pad.default constant_pad_nd.default")
def _pad(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    widths, mode = call["pad"], call.named().get("mode", "constant")
    for dim, size in enumerate(output.shape):
        at = 2 * (output.ndim - 1 - dim)
        left, right = widths[at : at + 2] or (0, 0)
        if left == right == 0:
            yield Axis(size, [Along(dim)], Along(dim))
        elif mode != "circular" and min(left, right) >= 0 and call.inputs[0].numel:
            mirrored = max(left, right) * (mode == "reflect")
            yield Axis(size, [Along(dim)], Along(dim), halo=(left + right + mirrored, mirrored))


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d")
@rule("upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def _upsample(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, sizes = call.inputs[0], call["output_size"]
    yield from first_input(call, output, range(2))
    for dim, factor, halo in exact_factors(call, source, output):
        apply = resizing(call.op, "output_size", sizes, dim - 2, factor) if sizes else None
        yield Axis(source.shape[dim], [Along(dim)], Along(dim, inner=factor), apply, halo=halo)


def exact_factors(
    call: OpCall, small: TensorMetadata, large: TensorMetadata
) -> Iterator[tuple[int, int, tuple[int, int] | None]]:
    """Each dimension along which an upsampling divides, with its factor and its halo."""
    named, name = call.named(), call.op.name()
    reach = 0 if "nearest" in name else 2 if "cubic" in name else 1
    scales = named.get("scale_factors") or [value for key, value in named.items() if key.startswith("scales")]
    for at, (size, scaled) in enumerate(zip(small.shape[2:], large.shape[2:], strict=True)):
        factor, rest = divmod(scaled, size)
        # Only a power of two has an exact reciprocal, and so the same source pixels from any origin.
        exact = not rest and not factor & (factor - 1) and not named.get("align_corners")
        if exact and (not scales or scales[at] in (None, factor)):
            yield at + 2, factor, (reach, reach) if reach else None
