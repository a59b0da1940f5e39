"""Upsampling, grid sampling and patches, and their gradients."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch

from snugfit.internal.layouts import is_channels_last, is_contiguous, is_dense_channels_last
from snugfit.internal.operators import Emit
from snugfit.internal.sizes import divides, in_numbers
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._ops.pooling import image_copies
from snugfit_meta_prop._tables.axes import Apply, again, first_input, resizing, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Outputs, copies, perhaps
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry
from snugfit_meta_prop._tables.windows import with_argument

aten = torch.ops.aten
# Up to here, a place survives being multiplied and divided by a weight in float32.
_EXACT_PLACES = 1 << 20


@rule("upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward")
@rule("_upsample_nearest_exact2d_backward upsample_linear1d_backward upsample_bilinear2d_backward")
@rule("upsample_trilinear3d_backward upsample_bicubic2d_backward")
def _upsample_backward_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def resized(dim: int, factor: int) -> Apply:
        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            length, scaled = part.stop - part.start, named["output_size"]
            scaled = with_argument(scaled, dim - 2, length * factor) if dim >= 2 else scaled
            sizes = with_argument(named["input_size"], dim, length)
            return again(emit, call.op, named, input_size=sizes, output_size=scaled)

        return apply

    for dim in range(2):
        yield Axis(output.shape[dim], [Along(dim)], Along(dim), resized(dim, 1))
    for dim, factor, halo in exact_factors(call, output, call.inputs[0]):
        yield Axis(output.shape[dim], [Along(dim, inner=factor)], Along(dim), resized(dim, factor), halo=halo)
    if "nearest" in call.op.name():
        return
    forward = getattr(aten, call.op.overloadpacket.__name__.removesuffix("_backward")).default
    total = output._replace(dtype=torch.promote_types(output.dtype, torch.float32))

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        length = part.stop - part.start
        sizes = with_argument(named["input_size"], dim, length)
        rows = again(emit, call.op, _unscaled(named, dim, length), input_size=sizes)
        return dim, rows, _taps(emit, call, forward, output, dim, part)

    def merge(emit: Emit, state: Sequence[Any], piece: Sequence[Any]) -> None:
        dim, rows, taps = piece
        for index, weight in taps:
            emit(aten.index_add_.default, state[0], dim, index, emit(aten.mul.Tensor, rows, weight))

    spread = Reduction([(total, 0)], merge, lambda emit, state: _cast(emit, state[0], total, output))
    for dim in _inexact_dims(call, output, call.inputs[0]):
        yield Axis(
            call.inputs[0].shape[dim], [Along(dim)], None, partial(apply, dim), spread, positional=True
        )


@rule("pixel_unshuffle.default")
def _pixel_unshuffle_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    factor, channel = call["downscale_factor"], output.ndim - 3
    yield from first_input(call, output, range(channel))
    yield Axis(call.inputs[0].shape[channel], [Along(channel)], Along(channel, inner=factor**2))
    for dim in (channel + 1, channel + 2):
        yield Axis(output.shape[dim], [Along(dim, inner=factor)], Along(dim))


@rule("im2col.default")
def _unfold_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - 2))


@rule("grid_sampler.default")
def _grid_sample_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield Axis(output.shape[0], [Along(0), Along(0)], Along(0))
    yield Axis(output.shape[1], [Along(1), None], Along(1))
    for dim in range(2, output.ndim):
        yield Axis(output.shape[dim], [None, Along(dim - 1)], Along(dim))


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d")
@rule("upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def _upsample_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, sizes = call.inputs[0], call["output_size"]
    yield from first_input(call, output, range(2))
    for dim, factor, halo in exact_factors(call, source, output):
        apply = resizing(call.op, "output_size", sizes, dim - 2, factor) if sizes else None
        yield Axis(source.shape[dim], [Along(dim)], Along(dim, inner=factor), apply, halo=halo)
    wide = source._replace(dtype=torch.promote_types(source.dtype, torch.float32))

    def blended(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """The piece's rows are blended from the whole source first, and then stretched in the other ways."""
        image, taps = next(iter(named.values())), _taps(emit, call, call.op, source, dim, part)
        terms = (emit(aten.mul.Tensor, emit(aten.index_select.default, image, dim, i), w) for i, w in taps)
        rows = _cast(emit, reduce(partial(emit, aten.add_.Tensor), terms), wide, source)
        return again(
            emit, call.op, _unscaled(named, dim, part.stop - part.start), **{next(iter(named)): rows}
        )

    for dim in _inexact_dims(call, source, output):
        yield Axis(output.shape[dim], [None], Along(dim), partial(blended, dim), positional=True)


def _inexact_dims(call: OpCall, small: TensorMetadata, large: TensorMetadata) -> list[int]:
    """Those that are stretched by any other factor. A blend is continuous, so rounding cannot move it far."""
    if "nearest" in call.op.name() or not small.dtype.is_floating_point:
        return []
    exact = [dim for dim, *_ in exact_factors(call, small, large)]
    grown = (
        dim for dim in range(2, small.ndim) if in_numbers(small.shape[dim]) < in_numbers(large.shape[dim])
    )
    return [dim for dim in grown if dim not in exact and small.shape[dim] < _EXACT_PLACES]


def _unscaled(named: dict[str, Any], dim: int, length: Any) -> dict[str, Any]:
    """The arguments with which `dim`, of this length, stays as it is."""
    changed = dict(named)
    for name, value in (("output_size", length), ("scale_factors", 1.0)):
        if named.get(name):
            changed[name] = with_argument(named[name], dim - 2, value)
    scales = [name for name in named if name.startswith("scales")]
    return changed | dict.fromkeys(scales[dim - 2 : dim - 1])


def _taps(
    emit: Emit, call: OpCall, forward: Any, small: TensorMetadata, dim: int, part: Part
) -> list[tuple[Any, Any]]:
    """For each step of a piece, the source's steps that it blends, with their weights as torch rounds them.

    Torch is asked by upsampling combs. A step meets one tooth of each, and a second set holds their numbers.
    """
    count, size, ones = 4 if "cubic" in forward.name() else 2, small.shape[dim], [1] * (small.ndim - 2)
    places, combs = (emit(aten.arange.default, n, device=small.device) for n in (size, count))
    teeth = emit(
        aten.eq.Tensor, emit(aten.remainder.Scalar, places, count), emit(aten.reshape.default, combs, [-1, 1])
    )
    teeth = emit(aten._to_copy.default, teeth, dtype=torch.promote_types(small.dtype, torch.float32))
    probe = emit(aten.cat.default, [teeth, emit(aten.mul.Tensor, teeth, places)])
    probe = emit(aten.reshape.default, probe, [1, 2 * count, *with_argument(ones, dim - 2, size)])
    named = {name: value for name, value in call.named().items() if name not in ("grad_output", "input_size")}
    for other in set(range(2, small.ndim)) - {dim}:
        named = _unscaled(named, other, 1)
    found = again(emit, forward, named, **{forward._schema.arguments[0].name: probe})
    found = emit(
        aten.slice.Tensor, emit(aten.reshape.default, found, [2, count, -1]), 2, part.start, part.stop
    )
    weights, moments = (emit(aten.select.int, found, 0, at) for at in range(2))
    # A tooth with no weight gets a near step, whose value is as likely to be finite.
    near = emit(aten.sum.dim_IntList, moments, [0])
    indices = emit(
        aten.where.self, emit(aten.eq.Scalar, weights, 0), near, emit(aten.div.Tensor, moments, weights)
    )
    indices = emit(aten.clamp.default, emit(aten.round.default, indices), 0, size - 1)
    indices = emit(aten._to_copy.default, indices, dtype=torch.int64)
    weights = emit(aten.reshape.default, weights, [count, -1, *ones[dim - 1 :]])
    return [
        (emit(aten.select.int, indices, 0, at), emit(aten.select.int, weights, 0, at)) for at in range(count)
    ]


def _cast(emit: Emit, value: Any, given: TensorMetadata, wanted: TensorMetadata) -> Any:
    return value if given.dtype == wanted.dtype else emit(aten._to_copy.default, value, dtype=wanted.dtype)


def exact_factors(
    call: OpCall, small: TensorMetadata, large: TensorMetadata
) -> Iterator[tuple[int, int, tuple[int, int] | None]]:
    """Each dimension along which an upsampling divides, with its factor and its halo."""
    named, name = call.named(), call.op.name()
    reach = 0 if "nearest" in name else 2 if "cubic" in name else 1
    scales = named.get("scale_factors") or [value for key, value in named.items() if key.startswith("scales")]
    for at, (size, scaled) in enumerate(zip(small.shape[2:], large.shape[2:], strict=True)):
        factor = int(scaled // size) if divides(size, scaled) else 0
        # Only a power of two has an exact reciprocal, and so the same source pixels from any origin.
        exact = factor and not factor & (factor - 1) and not named.get("align_corners")
        if exact and (not scales or scales[at] in (None, factor)):
            yield at + 2, factor, (reach, reach) if reach else None


@derivative("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_linear1d.vec")
@derivative("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec")
@derivative("upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec")
@derivative("_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec")
def _upsample_derivative(site: Site) -> Linearised | None:
    """Autograd's own formula would pin the image's size."""
    if site.form is Form.EAGER:
        return None
    result, named, source = site.forward(), site.named, site.call.inputs[0]
    backward = getattr(torch.ops.aten, f"{site.call.op.overloadpacket.__name__}_backward").default
    sizes = list(site.emit.value(result).shape[2:]), list(source.shape)
    corners = [named["align_corners"]] if "align_corners" in named else []

    def pull_back(cotangents: Gradients) -> Gradients:
        return [site.emit(backward, cotangents[0], *sizes, *corners, *named["scale_factors"] or ())]

    return Linearised(result, pull_back)


@entry(TEMPORARIES, "_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _antialiased_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU resamples one axis at a time, by a table of weights for each."""
    source, output = call.inputs[0], outputs[0]
    if source.device.type == "cuda":
        return perhaps(copies([source, output]))
    between = source.nbytes // max(source.shape[-1], 1) * output.shape[-1]
    tables = 64 * (sum(source.shape[2:]) + 2 * sum(output.shape[2:]))
    return perhaps([between, tables, *copies([source, output]), *[source.nbytes] * is_channels_last(source)])


@entry(TEMPORARIES, "affine_grid_generator.default")
def _affine_grid_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The grid of homogeneous coordinates has one more for each point."""
    output = outputs[0]
    return [output.nbytes + output.nbytes // output.shape[-1], *perhaps([8 * sum(output.shape), 1 << 17])]


@entry(TEMPORARIES, "im2col.default col2im.default")
def _patches_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The result starts as a tensor like the input, which is replaced if it is too small."""
    source = call.inputs[0]
    return [*copies([source]), *[source.nbytes] * (source.nbytes < outputs[0].nbytes)]


@entry(
    TEMPORARIES,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d",
)
@entry(TEMPORARIES, "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact2d")
@entry(TEMPORARIES, "_upsample_nearest_exact1d _upsample_nearest_exact3d")
def _upsample_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU tabulates, along each axis, up to four source indices and their weights."""
    source, output = call.inputs[0], outputs[0]
    tables = [192 * sum(output.shape[2:])] * (source.device.type == "cpu")
    # Either device may go through the other layout: for few channels, and on the CPU for a small result.
    small = bool(tables) and source.ndim == 4 and (sum(output.shape[-2:]) <= 128 or source.shape[1] == 3)
    is_cuda_volume = not tables and source.ndim == 5  # There is no kernel for its channels last.
    converts = small or (is_channels_last(source) and (source.shape[1] < 16 or is_cuda_volume))
    return perhaps([*tables, *([source.nbytes, output.nbytes] if converts else image_copies(call, outputs))])


@entry(TEMPORARIES, "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward")
@entry(TEMPORARIES, "_upsample_nearest_exact2d_backward upsample_linear1d_backward")
@entry(TEMPORARIES, "upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward")
def _upsample_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Some kernels have only channels first. CUDA's interpolations may take a slower, deterministic way."""
    gradient, output = call.inputs[0], outputs[0]
    nearest = "nearest" in call.op.name()
    if output.device.type == "cuda" and not nearest and torch.are_deterministic_algorithms_enabled():
        return perhaps([4 * gradient.numel] * 6)
    direct = is_contiguous(gradient) or (nearest and gradient.ndim == 4 and is_dense_channels_last(gradient))
    return [] if direct else perhaps([gradient.nbytes, output.nbytes])
