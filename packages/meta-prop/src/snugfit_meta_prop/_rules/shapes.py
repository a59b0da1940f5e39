"""Views, rearrangements and operators that make a tensor from nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, product
from operator import mul
from typing import Any

from snugfit._graph.axes import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._rules.table import again, aten, broadcast, dims_of, first_input, resizing, rule

# A slice that drops more than this from an end is no shift, and is better taken from the whole.
_LONGEST_SHIFT = 8


@rule("reshape.default")
def _reshape(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Count elements outermost first: a dimension spans from the count before it to the count after it.

    An axis is a span that lies within one dimension of each side, and divides both.
    """
    before, after = (list(accumulate(t.shape, mul, initial=1)) for t in (call.inputs[0], output))
    for source, target in product(range(len(before) - 1), range(output.ndim)):
        low, high = math.lcm(before[source], after[target]), math.gcd(before[source + 1], after[target + 1])
        if high > low and high % low == 0:
            inside = Along(source, low // before[source], before[source + 1] // high)
            outside = Along(target, low // after[target], after[target + 1] // high)
            apply = resizing(call.op, "shape", output.shape, target, outside.outer * outside.inner)
            yield Axis(high // low, [inside], outside, apply)


@rule("permute.default")
def _permute(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, source in enumerate(call["dims"]):
        yield Axis(output.shape[dim], [Along(source % output.ndim)], Along(dim))


@rule("expand.default")
def _expand(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        source = broadcast(call.inputs[0], dim - output.ndim)
        yield Axis(size, [source], Along(dim), resizing(call.op, "size", output.shape, dim))


@rule("select.int")
def _select(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    gone = call["dim"] % (output.ndim + 1)
    for dim, size in enumerate(output.shape):
        yield Axis(size, [Along(dim + (dim >= gone))], Along(dim))


@rule("slice.Tensor")
def _slice(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    cut = call["dim"] % output.ndim
    yield from first_input(call, output, (dim for dim in range(output.ndim) if dim != cut))
    size = call.inputs[0].shape[cut]
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(size)
    if step == 1 and max(start, size - stop) <= _LONGEST_SHIFT:

        def shifted(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            return emit(call.op, named["self"], cut, start)

        yield Axis(stop - start, [Along(cut)], Along(cut), shifted, halo=(0, start))


@rule("cat.default concat.default concatenate.default")
def _cat(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim in set(range(output.ndim)) - {call["dim"] % output.ndim}:
        # An empty vector may be joined to a tensor of any shape.
        inputs = [Along(dim) if tensor.ndim == output.ndim else None for tensor in call.inputs]
        yield Axis(output.shape[dim], inputs, Along(dim))


@rule("stack.default")
def _stack(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    new = call["dim"] % output.ndim
    for dim, size in enumerate(call.inputs[0].shape):
        yield Axis(size, [Along(dim)] * len(call.inputs), Along(dim + (dim >= new)))


@rule("roll.default flip.default")
def _reorder(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, set(range(output.ndim)) - set(dims_of(call["dims"], output.ndim)))


@rule("unfold.default")
def _unfold(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    ndim = call.inputs[0].ndim
    return first_input(call, output, set(range(ndim)) - set(dims_of(call["dimension"], ndim)))


@rule("repeat.default")
def _repeat(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, repeats = call.inputs[0], call["repeats"]
    for dim, times in enumerate(repeats):
        if (inside := broadcast(source, dim - output.ndim)) is not None:
            yield Axis(source.shape[inside.dim], [inside], Along(dim, outer=times))
        else:
            yield Axis(times, [None], Along(dim), resizing(call.op, "repeats", repeats, dim))


@rule("repeat_interleave.self_int")
def _repeat_interleave(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    if call["dim"] is not None and call["output_size"] is None:
        for dim, size in enumerate(call.inputs[0].shape):
            yield Axis(size, [Along(dim)], Along(dim, inner=output.shape[dim] // size))


@rule("pixel_shuffle.default")
def _pixel_shuffle(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    factor, ndim = call["upscale_factor"], output.ndim
    yield from first_input(call, output, range(ndim - 3))
    yield Axis(output.shape[-3], [Along(ndim - 3, inner=factor**2)], Along(ndim - 3))
    for dim in (ndim - 2, ndim - 1):
        yield Axis(call.inputs[0].shape[dim], [Along(dim)], Along(dim, inner=factor))


@rule("tril.default triu.default")
def _triangle(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield from first_input(call, output, range(output.ndim - 2))
    for dim, sign in ((output.ndim - 2, 1), (output.ndim - 1, -1)):

        def apply(emit: Emit, named: dict[str, Any], part: Part, sign: int = sign) -> Any:
            return again(emit, call.op, named, diagonal=part.start * sign + named["diagonal"])

        yield Axis(output.shape[dim], [Along(dim)], Along(dim), apply, positional=True)


@rule("full.default empty.memory_format")
def _filled(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        yield Axis(size, [], Along(dim), resizing(call.op, "size", output.shape, dim))


@rule("arange.default arange.start arange.start_step")
def _arange(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    first, step = call.named().get("start", 0), call.named().get("step", 1)
    # Steps that a dtype cannot hold exactly would round differently from another start.
    exact = not output.dtype.is_floating_point or (output.dtype.itemsize >= 4 and abs(call["end"]) < 1 << 24)
    if exact and first == int(first) and step == int(step):

        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            ends = (end * int(step) + int(first) for end in (part.start, part.stop))
            return emit(aten.arange.start_step, *ends, int(step), dtype=output.dtype, device=output.device)

        yield Axis(output.numel, [], Along(0), apply, positional=True)
