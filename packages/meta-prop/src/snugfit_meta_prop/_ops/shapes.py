"""Views, rearrangements, and operators that make a tensor from nothing."""

from collections.abc import Iterator
from itertools import accumulate, product
from operator import mul
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.operators import Emit
from snugfit.internal.sizes import are_equal, bounds, divides, gcd, in_numbers, lcm
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._tables.axes import again, broadcast, first_input, other_dims, resizing, rule
from snugfit_meta_prop._tables.costs import BEYOND_TRACED, TEMPORARIES, Outputs, copies, perhaps
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


@rule("slice_scatter.default select_scatter.default")
def _scatter_into_view_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """Given the piece itself, the kernel would copy all of the storage that it lies in."""
        return again(emit, call.op, named, self=emit(aten.clone.default, named["self"]))

    cut, keeps_dim = call["dim"] % output.ndim, call.inputs[1].ndim == output.ndim
    for at, dim in enumerate(dim for dim in range(output.ndim) if dim != cut):
        yield Axis(output.shape[dim], [Along(dim), Along(dim if keeps_dim else at)], Along(dim), apply)


@rule("slice_backward.default select_backward.default")
def _placed_among_zeros_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    cut, keeps_dim = call["dim"] % output.ndim, call.inputs[0].ndim == output.ndim
    for at, dim in enumerate(dim for dim in range(output.ndim) if dim != cut):
        apply = resizing(call.op, "input_sizes", output.shape, dim)
        yield Axis(output.shape[dim], [Along(dim if keeps_dim else at)], Along(dim), apply)


# A slice that drops more than this from an end is no shift, and is better taken from the whole.
_LONGEST_SHIFT = 8


@rule("reshape.default")
def _reshape_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Count elements outermost first: a dimension spans from the count before it to the count after it.

    An axis is a span that lies within one dimension of each side, and divides both.
    """
    before, after = (list(accumulate(t.shape, mul, initial=1)) for t in (call.inputs[0], output))
    for source, target in product(range(len(before) - 1), range(output.ndim)):
        low, high = lcm(before[source], after[target]), gcd(before[source + 1], after[target + 1])
        if divides(low, high) and not are_equal(low, high):
            inside = Along(source, low // before[source], before[source + 1] // high)
            outside = Along(target, low // after[target], after[target + 1] // high)
            apply = resizing(call.op, "shape", output.shape, target, outside.outer * outside.inner)
            yield Axis(high // low, [inside], outside, apply)


@rule("permute.default")
def _permute_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, source in enumerate(call["dims"]):
        yield Axis(output.shape[dim], [Along(source % output.ndim)], Along(dim))


@rule("expand.default")
def _expand_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        source = broadcast(call.inputs[0], dim - output.ndim)
        yield Axis(size, [source], Along(dim), resizing(call.op, "size", output.shape, dim))


@rule("select.int")
def _select_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    gone = call["dim"] % (output.ndim + 1)
    for dim, size in enumerate(output.shape):
        yield Axis(size, [Along(dim + (dim >= gone))], Along(dim))


@rule("slice.Tensor")
def _slice_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    cut = call["dim"] % output.ndim
    yield from first_input(call, output, (dim for dim in range(output.ndim) if dim != cut))
    size = call.inputs[0].shape[cut]
    start, stop, step = bounds(call["start"], call["end"], call["step"], size)
    if step == 1 and all(in_numbers(n) <= _LONGEST_SHIFT >= n for n in (start, size - stop)):

        def shifted(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            return emit(call.op, named["self"], cut, start)

        yield Axis(stop - start, [Along(cut)], Along(cut), shifted, halo=(0, start))


@rule("cat.default concat.default concatenate.default")
def _cat_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim in set(range(output.ndim)) - {call["dim"] % output.ndim}:
        # An empty vector may be joined to a tensor of any shape.
        inputs = [Along(dim) if tensor.ndim == output.ndim else None for tensor in call.inputs]
        yield Axis(output.shape[dim], inputs, Along(dim))


@rule("stack.default")
def _stack_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    new = call["dim"] % output.ndim
    for dim, size in enumerate(call.inputs[0].shape):
        yield Axis(size, [Along(dim)] * len(call.inputs), Along(dim + (dim >= new)))


@rule("roll.default flip.default")
def _reorder_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, other_dims(call["dims"], output.ndim))


@rule("unfold.default")
def _unfold_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    ndim = call.inputs[0].ndim
    return first_input(call, output, other_dims(call["dimension"], ndim))


@rule("repeat.default")
def _repeat_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, repeats = call.inputs[0], call["repeats"]
    for dim, times in enumerate(repeats):
        if (inside := broadcast(source, dim - output.ndim)) is not None:
            yield Axis(source.shape[inside.dim], [inside], Along(dim, outer=times))
        else:
            yield Axis(times, [None], Along(dim), resizing(call.op, "repeats", repeats, dim))


@rule("repeat_interleave.self_int")
def _repeat_interleave_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    if call["dim"] is not None and call["output_size"] is None:
        for dim, size in enumerate(call.inputs[0].shape):
            yield Axis(size, [Along(dim)], Along(dim, inner=output.shape[dim] // size))


@rule("pixel_shuffle.default")
def _pixel_shuffle_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    factor, ndim = call["upscale_factor"], output.ndim
    yield from first_input(call, output, range(ndim - 3))
    yield Axis(output.shape[-3], [Along(ndim - 3, inner=factor**2)], Along(ndim - 3))
    for dim in (ndim - 2, ndim - 1):
        yield Axis(call.inputs[0].shape[dim], [Along(dim)], Along(dim, inner=factor))


@rule("tril.default triu.default")
def _triangle_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield from first_input(call, output, range(output.ndim - 2))
    for dim, sign in ((output.ndim - 2, 1), (output.ndim - 1, -1)):

        def apply(emit: Emit, named: dict[str, Any], part: Part, sign: int = sign) -> Any:
            return again(emit, call.op, named, diagonal=part.start * sign + named["diagonal"])

        yield Axis(output.shape[dim], [Along(dim)], Along(dim), apply, positional=True)


@rule("full.default empty.memory_format")
def _filled_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        yield Axis(size, [], Along(dim), resizing(call.op, "size", output.shape, dim))


@rule("arange.default arange.start arange.start_step")
def _arange_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    given = call.named().get("start", 0), call.named().get("step", 1)
    first, step = (each if isinstance(each, int) else int(each) for each in given)  # A size stays a symbol.
    # Steps that a dtype cannot hold exactly would round differently from another start.
    exact = not output.dtype.is_floating_point or (output.dtype.itemsize >= 4 and abs(call["end"]) < 1 << 24)
    if exact and (first, step) == given:

        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            ends = (end * step + first for end in (part.start, part.stop))
            return emit(aten.arange.start_step, *ends, step, dtype=output.dtype, device=output.device)

        yield Axis(output.numel, [], Along(0), apply, positional=True)


@entry(TEMPORARIES, "unfold_backward.default")
def _unfold_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It numbers the places along its dimension."""
    return [8 * outputs[0].shape[call["dim"]] if outputs[0].ndim else 8]


@entry(TEMPORARIES, "cat stack")
def _concatenation_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return perhaps(t.numel * outputs[0].dtype.itemsize for t in call.inputs if t.dtype != outputs[0].dtype)


@entry(TEMPORARIES, "gelu_.default silu_.default mish_.default elu_.default hardswish_.default")
@entry(TEMPORARIES, "hardtanh_.default leaky_relu_.default")
@entry(TEMPORARIES, "empty_strided constant_pad_nd flip repeat slice_scatter")
@entry(TEMPORARIES, "slice_backward.default select_backward.default glu_backward.default")
def _reads_any_strides(call: OpCall, outputs: Outputs) -> list[int]:
    return []


@entry(TEMPORARIES, "select_scatter")
def _select_scatter_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It copies all of the storage that its input lies in, which the meta device does not."""
    return perhaps([outputs[0].nbytes]) * (outputs[0].ndim == 1)


@entry(TEMPORARIES, "roll")
def _roll_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """One dimension at a time."""
    on_cuda, is_flattened = outputs[0].device.type == "cuda", not call["dims"]
    copied = perhaps(copies(call.inputs)) * (on_cuda or is_flattened)
    return [outputs[0].nbytes] * (min(len(call["shifts"]), 3) - 1) + copied


@entry(BEYOND_TRACED, "as_strided as_strided_copy as_strided_scatter")
def _overlaps_beyond_traced(call: OpCall, largest: TensorMetadata) -> int:
    """It numbers the elements of the storage, and counts how often each is read."""
    return largest.numel * (16 + 2 * largest.dtype.itemsize)


# Each join lists its pieces anew, so planning would take quadratic time. This many become one piece.
_MOST_PIECES = 32


@derivative("slice.Tensor")
def _slice_derivative(site: Site) -> Linearised | None:
    call, source = site.call, site.call.inputs[0]
    dim = call["dim"] % source.ndim
    start, stop, step = bounds(call["start"], call["end"], call["step"], source.shape[dim])
    if site.form is Form.EAGER or step != 1 or stop <= start or not source.numel:
        return None
    widths = [*[0, 0] * (source.ndim - 1 - dim), start, source.shape[dim] - stop]

    def pull_back(cotangents: Gradients) -> Gradients:
        if cotangents[0] is None or not any(widths):
            return cotangents
        return [site.emit.one(aten.constant_pad_nd.default, cotangents[0], widths)]

    return Linearised(site.forward(), pull_back)


@derivative("select.int")
def _select_derivative(site: Site) -> Linearised | None:
    """As a slice of one, so that the steps of a recurrence have their gradients joined."""
    emit, call, shape = site.emit, site.call, site.call.inputs[0].shape
    if site.form is Form.EAGER or not call.inputs[0].numel:
        return None
    dim = call["dim"] % len(shape)
    start = call["index"] % shape[dim]
    widths = [*[0, 0] * (len(shape) - 1 - dim), start, shape[dim] - start - 1]

    def pull_back(cotangents: Gradients) -> Gradients:
        piece = cotangents[0] and emit.reshape(cotangents[0], [*shape[:dim], 1, *shape[dim + 1 :]])
        return [emit.one(aten.constant_pad_nd.default, piece, widths) if piece and any(widths) else piece]

    return Linearised(site.forward(), pull_back)


_WRITTEN_PARTS = {
    aten.slice_scatter.default: (aten.slice.Tensor, ("dim", "start", "end", "step")),
    aten.select_scatter.default: (aten.select.int, ("dim", "index")),
    aten.diagonal_scatter.default: (aten.diagonal.default, ("offset", "dim1", "dim2")),
}


@derivative(_WRITTEN_PARTS)
def _complex_scatter_derivative(site: Site) -> Linearised | None:
    """Autograd refuses these for complex numbers, but takes the write through a view that each stands for."""
    if not site.call.inputs[0].dtype.is_complex:
        return None
    emit, (view, names) = site.emit, _WRITTEN_PARTS[site.call.op]
    place = [site.call[name] for name in names]

    def pull_back(cotangents: Gradients) -> Gradients:
        written = emit.one(view, cotangents[0], *place)
        rest = emit.one(site.call.op, cotangents[0], emit(aten.zeros_like.default, written), *place)
        return [each if wanted else None for each, wanted in zip((rest, written), site.wanted, strict=True)]

    return Linearised(site.forward(), pull_back)


class _Padded(NamedTuple):
    """Tensors side by side along one dimension, between zeros. `widths` is `constant_pad_nd`'s argument."""

    widths: list[int]
    pieces: list[fx.Node]


def _as_padded(emit: Emitter, node: fx.Node) -> _Padded | None:
    if node.target is not aten.constant_pad_nd.default or len(node.args) != 2 or node.kwargs:
        return None
    source, widths = cast(tuple[Any, list[int]], node.args)
    if not widths or any(widths[:-2]) or min(widths) < 0:
        return None
    joined = source.target is aten.cat.default and source.args[1:] == (-len(widths) // 2,)
    pieces = list(source.args[0]) if joined else [source]
    return _Padded(list(widths), pieces if len(pieces) < _MOST_PIECES else [source])


def added(emit: Emitter, total: fx.Node, gradient: fx.Node) -> fx.Node:
    """The sum of two gradients of one tensor. Those of adjacent slices, as from `split`, are joined."""
    first, second = _as_padded(emit, total), _as_padded(emit, gradient)
    if first and second and len(first.widths) == len(second.widths):
        (first, second), dim = sorted((first, second), key=lambda each: each.widths), -len(first.widths) // 2
        if first.widths[-1] + second.widths[-2] == emit.value(total).shape[dim]:
            joined = emit.one(aten.cat.default, [*first.pieces, *second.pieces], dim)
            widths = [*first.widths[:-1], second.widths[-1]]
            return emit.one(aten.constant_pad_nd.default, joined, widths) if any(widths) else joined
    return emit.one(aten.add.Tensor, total, gradient)
