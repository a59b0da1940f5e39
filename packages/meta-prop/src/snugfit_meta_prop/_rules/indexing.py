"""Operators that read or write by index. A table is read whole while its indices are divided."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from snugfit._graph.axes import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._rules.contractions import add_into
from snugfit_meta_prop._rules.table import again, aten, broadcast, first_input, rule


@rule("embedding.default")
def _embedding(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape[:-1]):
        yield Axis(size, [None, Along(dim)], Along(dim))
    yield Axis(output.shape[-1], [Along(1), None], Along(output.ndim - 1))


@rule("one_hot.default")
def _one_hot(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - 1))


@rule("index_select.default")
def _index_select(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        indexed = dim == call["dim"] % output.ndim
        yield Axis(size, [None, Along(0)] if indexed else [Along(dim), None], Along(dim))


@rule("gather.default")
def _gather(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        if dim == call["dim"] % output.ndim:
            yield Axis(size, [None, Along(dim)], Along(dim))
        elif call.inputs[0].shape[dim] == size:
            yield Axis(size, [Along(dim), Along(dim)], Along(dim))
    if _picks_one(call):

        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            index, keep = _within(emit, call, named, part)
            return (keep(again(emit, call.op, named, index=index)),)

        dim = call["dim"] % output.ndim
        total = Reduction([(output, 0)], add_into, lambda emit, state: state[0])
        yield Axis(call.inputs[0].shape[dim], [Along(dim), None], None, apply, total, positional=True)


def _picks_one(call: OpCall) -> bool:
    """Whether there is one index for each row, as there is one label."""
    source, index, *others = call.inputs
    one = source.ndim == index.ndim > 0 and index.shape[call["dim"]] == 1
    return one and source.dtype.is_floating_point and all(each.shape == index.shape for each in others)


def _within(emit: Emit, call: OpCall, named: dict[str, Any], part: Part) -> tuple[Any, Callable[[Any], Any]]:
    """The index into a piece, and a function that zeroes the values whose index lies outside it."""
    source, shifted = call.inputs[0], emit(aten.sub.Tensor, named["index"], part.start)
    index = emit(aten.clamp.default, shifted, 0, part.stop - part.start - 1)
    # Gathering the zeros raises for an index that is out of bounds, as the whole call would.
    zero = emit(aten.full.default, [], 0, dtype=source.dtype, device=source.device)
    zeros = emit(aten.expand.default, zero, list(source.shape))
    zeros = emit(aten.gather.default, zeros, named["dim"], named["index"])
    inside = emit(aten.eq.Tensor, index, shifted)
    return index, lambda values: emit(aten.where.self, inside, values, zeros)


@rule("scatter.src scatter.value scatter_add.default")
def _scatter(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        same = all(tensor.ndim == output.ndim and tensor.shape[dim] == size for tensor in call.inputs)
        if same and dim != call["dim"] % output.ndim:
            yield Axis(size, [Along(dim)] * len(call.inputs), Along(dim))
    if call.op is aten.scatter_add.default and _picks_one(call):

        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            index, keep = _within(emit, call, named, part)
            return again(emit, call.op, named, index=index, src=keep(named["src"]))

        dim = call["dim"] % output.ndim
        yield Axis(output.shape[dim], [Along(dim), None, None], Along(dim), apply, positional=True)


@rule("index.Tensor")
def _index(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """The indices' common shape stands where they stood if they are adjacent, and otherwise first."""
    source, *indices = call.inputs
    indexed = [dim for dim, index in enumerate(call["indices"]) if index is not None]
    kept = [dim for dim in range(source.ndim) if dim not in indexed]
    width = output.ndim - len(kept)
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    for at in range(width):
        inputs = [None, *(broadcast(index, at - width) for index in indices)]
        yield Axis(output.shape[first + at], inputs, Along(first + at))
    for at, dim in enumerate(kept):
        yield Axis(source.shape[dim], [Along(dim), *[None] * len(indices)], Along(at + width * (at >= first)))
