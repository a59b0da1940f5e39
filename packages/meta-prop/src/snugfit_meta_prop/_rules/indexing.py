"""Operators that read or write by index. A table is read whole while its indices are divided."""

from __future__ import annotations

from collections.abc import Iterator

from snugfit.plugin import Along, Axis, OpCall, TensorMetadata
from snugfit_meta_prop._rules.table import broadcast, rule


@rule("embedding.default")
def _embedding(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape[:-1]):
        yield Axis(size, [None, Along(dim)], Along(dim))
    yield Axis(output.shape[-1], [Along(1), None], Along(output.ndim - 1))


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


@rule("scatter.src scatter.value scatter_add.default")
def _scatter(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        same = all(tensor.ndim == output.ndim and tensor.shape[dim] == size for tensor in call.inputs)
        if same and dim != call["dim"] % output.ndim:
            yield Axis(size, [Along(dim)] * len(call.inputs), Along(dim))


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
