"""Operators that read by index. A table is read whole while its indices are divided."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit.internal.operators import Emit
from snugfit.internal.sizes import common_shape
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._ops.scatters import index_within, picks_few, picks_one, sorting, within_piece
from snugfit_meta_prop._tables.axes import add_into, again, broadcast, first_input, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Guess, Outputs, copies, is_on_cpu, perhaps
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


@rule("embedding_dense_backward.default")
def _embedding_backward_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    indices, width, padding = call.inputs[1], output.shape[1], call["padding_idx"]
    yield Axis(width, [Along(indices.ndim), None], Along(1))
    wide = torch.promote_types(output.dtype, torch.float32)

    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        rows = emit(aten.reshape.default, named["grad_output"], [-1, width])
        rows = rows if wide == output.dtype else emit(aten._to_copy.default, rows, dtype=wide)
        emit(aten.index_add_.default, total, 0, emit(aten.reshape.default, named["indices"], [-1]), rows)

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """No table is made for a piece: its rows wait for the total."""
        return (partial(add, emit, named),)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        if padding >= 0:
            emit(aten.zero_.default, emit(aten.select.int, state[0], 0, padding))
        return state[0] if wide == output.dtype else emit(aten._to_copy.default, state[0], dtype=output.dtype)

    total = Reduction([(output._replace(dtype=wide), 0)], lambda emit, state, rows: rows[0](state[0]), finish)
    for dim, size in enumerate(() if call["scale_grad_by_freq"] else indices.shape):
        yield Axis(size, [Along(dim), Along(dim)], None, apply, total)


@rule("embedding.default")
def _embedding_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape[:-1]):
        yield Axis(size, [None, Along(dim)], Along(dim))
    yield Axis(output.shape[-1], [Along(1), None], Along(output.ndim - 1))


@rule("one_hot.default")
def _one_hot_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - 1))


@rule("index_select.default")
def _index_select_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        indexed = dim == call["dim"] % output.ndim
        yield Axis(size, [None, Along(0)] if indexed else [Along(dim), None], Along(dim))


@rule("gather.default")
def _gather_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        if dim == call["dim"] % output.ndim:
            yield Axis(size, [None, Along(dim)], Along(dim))
        elif call.inputs[0].shape[dim] == size:
            yield Axis(size, [Along(dim), Along(dim)], Along(dim))
    if picks_one(call):

        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            index, keep = within_piece(emit, call, named, part)
            return (keep(again(emit, call.op, named, index=index)),)

        dim = call["dim"] % output.ndim
        total = Reduction([(output, 0)], add_into, lambda emit, state: state[0])
        yield Axis(call.inputs[0].shape[dim], [Along(dim), None], None, apply, total, positional=True)


@rule("index.Tensor")
def _index_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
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

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        own, inside = index_within(emit, call, named, dim, part)
        local = [*named["indices"][:dim], own, *named["indices"][dim + 1 :]]
        trailing = [1] * (output.ndim - first - width)
        inside = emit(aten.reshape.default, inside, [*call["indices"][dim].shape, *trailing])
        return inside, again(emit, call.op, named, indices=local)

    def merge(emit: Emit, state: Sequence[Any], piece: Sequence[Any]) -> None:
        emit(aten.copy_.default, state[0], emit(aten.where.self, *piece, state[0]))

    picked = Reduction([(output, 0)], merge, lambda emit, state: state[0])
    for dim in indexed if picks_few(call) else ():
        inputs = [Along(dim), *[None] * len(indices)]
        yield Axis(source.shape[dim], inputs, None, partial(apply, dim), picked, positional=True)


@entry(TEMPORARIES, "embedding_dense_backward.default")
def _embedding_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    (cotangent, indices), (rows, width) = call.inputs, outputs[0].shape
    if is_on_cpu(outputs):
        return copies(call.inputs)
    # Each run of up to ten equal indices is first summed into a row of full precision.
    runs = indices.numel // 10 + min(indices.numel, rows)
    partial_sums = runs * width * max(cotangent.dtype.itemsize, 4)
    # Up to 3,072 indices have a kernel with no workspace.
    is_sorted = indices.numel > 3072 or call["scale_grad_by_freq"]
    return [*copies(call.inputs), *[*perhaps([partial_sums]), *sorting(indices.numel + runs)] * is_sorted]


@entry(TEMPORARIES, "index.Tensor")
def _index_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Indices become int64, and on CUDA contiguous at their common shape if their strides differ."""
    source, *indices = call.inputs
    moved = [8 * t.numel for t in indices if t.dtype != torch.int64 or t.device != source.device]
    if source.device.type == "cuda" and len(indices) > 1:
        moved += perhaps([8 * math.prod(common_shape(*(t.shape for t in indices)))] * len(indices))
    return moved


@entry(TEMPORARIES, "embedding index_select")
def _rows_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    table, indices = call.inputs
    is_inner = call.named().get("dim", 0) != 0
    on_cpu = table.device.type == "cpu"
    return [
        *(copies([indices]) if on_cpu else perhaps(copies([indices]))),
        *perhaps(copies([table])) * (on_cpu or is_inner),
    ]


@entry(TEMPORARIES, "_embedding_bag _embedding_bag_forward_only")
def _bags_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU may add in float32, and notes each index's bag."""
    table, indices = call.inputs[:2]
    on_cpu = [8 * indices.numel, 8 * indices.numel, *copies([table])]
    if table.device.type == "cpu" and table.dtype.itemsize < 4:
        return list(map(Guess, [*on_cpu, 4 * outputs[0].numel]))
    return perhaps([*copies(call.inputs[1:]), *on_cpu * (table.device.type == "cpu")])
