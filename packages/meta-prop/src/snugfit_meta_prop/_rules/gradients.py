"""The operators that autograd's formulas for activations, shapes, lookups and losses are made of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._operators import CPU_FLASH, CPU_FLASH_BACKWARD
from snugfit_meta_prop._rules.table import again, aten, broadcast, dims_of, pointwise, resizing, rule


@rule("_softmax_backward_data.default _log_softmax_backward_data.default _safe_softmax.default")
@rule("glu_backward.default")
def _along_one_dim(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim in sorted(set(range(output.ndim)) - set(dims_of(call["dim"], output.ndim))):
        yield Axis(output.shape[dim], [Along(dim)] * len(call.inputs), Along(dim))


@rule("slice_scatter.default select_scatter.default")
def _scatter_into_view(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """Given the piece itself, the kernel would copy all of the storage that it lies in."""
        return again(emit, call.op, named, self=emit(aten.clone.default, named["self"]))

    cut, keeps_dim = call["dim"] % output.ndim, call.inputs[1].ndim == output.ndim
    for at, dim in enumerate(dim for dim in range(output.ndim) if dim != cut):
        yield Axis(output.shape[dim], [Along(dim), Along(dim if keeps_dim else at)], Along(dim), apply)


@rule("slice_backward.default select_backward.default")
def _placed_among_zeros(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    cut, keeps_dim = call["dim"] % output.ndim, call.inputs[0].ndim == output.ndim
    for at, dim in enumerate(dim for dim in range(output.ndim) if dim != cut):
        apply = resizing(call.op, "input_sizes", output.shape, dim)
        yield Axis(output.shape[dim], [Along(dim if keeps_dim else at)], Along(dim), apply)


@rule("mse_loss_backward.default smooth_l1_loss_backward.default huber_loss_backward.default")
@rule("binary_cross_entropy_backward.default")
def _unreduced_loss(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return pointwise(call, output) if call["reduction"] == 0 else iter(())


@rule("index_add.default")
def _index_add(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim in sorted(set(range(output.ndim)) - set(dims_of(call["dim"], output.ndim))):
        yield Axis(output.shape[dim], [Along(dim), None, Along(dim)], Along(dim))


@rule("index_put.default")
def _index_put(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """The dimensions that are not indexed. The values line up with what `index` would read."""
    _, *indices, values = call.inputs
    indexed = [dim for dim, index in enumerate(call["indices"]) if index is not None]
    if not indices or any(each.dtype in (torch.bool, torch.uint8) for each in indices):
        return
    kept = [dim for dim in range(output.ndim) if dim not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    width = max(each.ndim for each in indices)
    for at, dim in enumerate(kept):
        place = broadcast(values, at - len(kept) - width * (at < first))
        yield Axis(output.shape[dim], [Along(dim), *[None] * len(indices), place], Along(dim))


@rule("embedding_dense_backward.default")
def _embedding_backward(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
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


@rule([CPU_FLASH, CPU_FLASH_BACKWARD])
def _cpu_flash(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    query, key, mask = call["query"], call["key"], call["attn_mask"]
    masks, group = [mask] * (mask is not None), query.shape[1] // key.shape[1]
    count = len(call.inputs) - len(masks)
    for dim in range(1 + (group == 1)):
        inputs = [*[Along(dim)] * count, *(broadcast(each, dim - 4) for each in masks)]
        yield Axis(query.shape[dim], inputs, Along(dim))
    if call.op is CPU_FLASH and group > 1:
        heads = Along(1, inner=group)
        inputs = [heads, Along(1), Along(1), *(broadcast(each, -3) and heads for each in masks)]
        yield Axis(key.shape[1], inputs, heads)
    if call.op is CPU_FLASH and not call["is_causal"]:
        yield Axis(query.shape[2], [Along(2), None, None, *(broadcast(each, -2) for each in masks)], Along(2))
