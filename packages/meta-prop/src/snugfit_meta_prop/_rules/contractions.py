"""Matrix products and their kin, described by a label for each dimension, as in einsum."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.einsum import einsum_labels
from snugfit._graph.layouts import HALF
from snugfit._graph.values import dense_strides
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._rules.table import Apply, again, aten, rule

Labels = Sequence[Hashable]

WIDENING_PRODUCT = torch.ops.snugfit.add_product_.default


def labelled(
    call: OpCall, inputs: Sequence[Labels], result: Labels, output: TensorMetadata, apply: Apply | None = None
) -> Iterator[Axis]:
    """An independent axis for each label of the result."""
    for dim, label in enumerate(result):
        yield Axis(output.shape[dim], _places(call, inputs, label), Along(dim), apply)


def _places(call: OpCall, inputs: Sequence[Labels], label: Hashable) -> list[Along | None]:
    return [
        Along(labels.index(label)) if label in labels and tensor.shape[labels.index(label)] != 1 else None
        for tensor, labels in zip(call.inputs, inputs, strict=True)
    ]


def _summed(
    call: OpCall,
    inputs: Sequence[Labels],
    label: Hashable,
    output: TensorMetadata,
    add: Callable[[Emit, dict[str, Any], Any], object],
) -> Iterator[Axis]:
    """`add(emit, named, total)` adds the call on a piece of the inner axis into a total of full precision."""
    places = _places(call, inputs, label)
    sizes = [tensor.shape[place.dim] for tensor, place in zip(call.inputs, places, strict=True) if place]
    wide = torch.float32 if output.dtype in HALF else output.dtype

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """No partial result is made: the work waits until there is a total to add it into."""
        return (partial(add, emit, named),)

    def merge(emit: Emit, state: Sequence[Any], waiting: Sequence[Any]) -> None:
        waiting[0](state[0])

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        return state[0] if wide == output.dtype else emit(aten._to_copy.default, state[0], dtype=output.dtype)

    if sizes:
        total = output._replace(dtype=wide, stride=dense_strides(output.shape))
        yield Axis(sizes[0], places, None, apply, Reduction([(total, 0)], merge, finish))


def _add_product(
    left: TensorMetadata, right: TensorMetadata, emit: Emit, total: Any, first: Any, second: Any
) -> None:
    """Adds `first @ second`, which are pieces of `left` and `right` along their inner axis."""
    if right.ndim <= 2:
        batch, rows = (), math.prod(left.shape[:-1])
    else:
        batch, rows = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), math.prod(left.shape[-2:-1])
    columns = right.shape[-1] if right.ndim > 1 else 1
    stack: list[int] = [math.prod(batch)] if batch else []

    def as_matrices(piece: Any, whole: TensorMetadata, shape: list[int]) -> Any:
        if batch and whole.shape[:-2] != batch:
            piece = emit(aten.expand.default, piece, [*batch, *shape])
        elif whole.ndim == len(stack) + 2:
            return piece
        return emit(aten.reshape.default, piece, [*stack, *shape])

    if batch and left.ndim == 1:
        first = emit(aten.reshape.default, first, [1, -1])
    if not left.ndim == right.ndim == len(stack) + 2:
        total = emit(aten.reshape.default, total, [*stack, rows, columns])
    op = WIDENING_PRODUCT if left.dtype in HALF else aten.baddbmm_.default if batch else aten.addmm_.default
    emit(op, total, as_matrices(first, left, [rows, -1]), as_matrices(second, right, [-1, columns]))


def add_into(emit: Emit, state: Sequence[Any], pieces: Sequence[Any]) -> None:
    for total, piece in zip(state, pieces, strict=True):
        emit(aten.add_.Tensor, total, piece)


def _batch(count: int) -> list[Hashable]:
    """Labels for batch dimensions, which line up from the right."""
    return list(range(-count, 0))


@rule("matmul.default mm.default bmm.default mv.default dot.default")
def _matmul(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    left, right = call.inputs
    rows, columns = ["rows"] * (left.ndim > 1), ["columns"] * (right.ndim > 1)
    inputs: list[Labels] = [
        [*_batch(left.ndim - 2), *rows, "inner"],
        [*_batch(right.ndim - 2), "inner", *columns],
    ]
    yield from labelled(call, inputs, [*_batch(max(left.ndim, right.ndim) - 2), *rows, *columns], output)

    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        first, second = (named[argument.name] for argument in call.op._schema.arguments)
        _add_product(left, right, emit, total, first, second)

    yield from _summed(call, inputs, "inner", output, add)


@rule("addmm.default baddbmm.default")
def _addmm(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    batch = _batch(output.ndim - 2)
    result = [*batch, "rows", "columns"]
    addend = result[output.ndim - call.inputs[0].ndim :]
    return labelled(call, [addend, [*batch, "rows", "inner"], [*batch, "inner", "columns"]], result, output)


@rule("linear.default")
def linear_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, weight, *bias = call.inputs

    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        transposed = weight._replace(shape=weight.shape[::-1], stride=weight.stride[::-1])
        second = emit(aten.permute.default, named["weight"], [1, 0])
        _add_product(source, transposed, emit, total, named["input"], second)

    if weight.ndim == 2:
        result = [*_batch(source.ndim - 1), "out"]
        inputs: list[Labels] = [
            [*result[:-1], "in"],
            ["out", "in"],
            *(result[output.ndim - each.ndim :] for each in bias),
        ]
        yield from labelled(call, inputs, result, output)
        if not bias:
            yield from _summed(call, inputs, "in", output, add)


@rule("outer.default")
def _outer(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return labelled(call, ["i", "j"], "ij", output)


@rule("einsum.default")
def _einsum(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        tensors = named["tensors"]
        if output.dtype in HALF:
            tensors = [emit(aten._to_copy.default, each, dtype=torch.float32) for each in tensors]
        emit(aten.add_.Tensor, total, again(emit, call.op, named, tensors=tensors))

    inputs, result = einsum_labels(call["equation"], [tensor.ndim for tensor in call.inputs])
    repeated = {label for labels in inputs for label in labels if labels.count(label) > 1}
    for axis, label in zip(labelled(call, inputs, result, output), result, strict=True):
        if label not in repeated:
            yield axis
    for label in sorted({label for labels in inputs for label in labels} - {*result, *repeated}, key=str):
        yield from _summed(call, inputs, label, output, add)


@rule("cdist.default")
def _cdist(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    left, right = call.inputs
    # By default more than 25 rows go through a matrix product, which rounds differently: pieces must agree.
    mode = call["compute_mode"] or (1 if max(output.shape[-2:]) > 25 else 2)

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, compute_mode=mode)

    inputs = [[*_batch(left.ndim - 2), "rows", "inner"], [*_batch(right.ndim - 2), "columns", "inner"]]
    return labelled(call, inputs, [*_batch(output.ndim - 2), "rows", "columns"], output, apply)
