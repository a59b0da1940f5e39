"""Matrix products and their kin, described by a label for each dimension, as in einsum."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.einsum import einsum_labels
from snugfit._graph.layouts import HALF
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._rules.table import Apply, again, aten, rule

Labels = Sequence[Hashable]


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
    product: Callable[..., Any],
) -> Iterator[Axis]:
    """`product(emit, named)` is the call on a piece of the inner axis. Half precision is widened first."""
    places = _places(call, inputs, label)
    sizes = [tensor.shape[place.dim] for tensor, place in zip(call.inputs, places, strict=True) if place]
    wide = torch.float32 if output.dtype in HALF else output.dtype

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        def widened(value: Any) -> Any:
            return emit(aten._to_copy.default, value, dtype=wide)

        if wide != output.dtype:
            described = call.named()
            for name in (name for name in named if isinstance(described[name], TensorMetadata)):
                named = {**named, name: widened(named[name])}
            if "tensors" in named:
                named = {**named, "tensors": [widened(each) for each in named["tensors"]]}
        return (product(emit, named),)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        return state[0] if wide == output.dtype else emit(aten._to_copy.default, state[0], dtype=output.dtype)

    if sizes:
        total = Reduction([(output._replace(dtype=wide), 0)], add_into, finish)
        yield Axis(sizes[0], places, None, apply, total)


def add_into(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
    for total, piece in zip(state, partial, strict=True):
        emit(aten.add_.Tensor, total, piece)


def _batch(count: int) -> list[Hashable]:
    """Labels for batch dimensions, which line up from the right."""
    return list(range(-count, 0))


def _same_call(call: OpCall) -> Callable[..., Any]:
    return lambda emit, named: again(emit, call.op, named)


@rule("matmul.default mm.default bmm.default mv.default dot.default")
def _matmul(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    left, right = call.inputs
    rows, columns = ["rows"] * (left.ndim > 1), ["columns"] * (right.ndim > 1)
    inputs: list[Labels] = [
        [*_batch(left.ndim - 2), *rows, "inner"],
        [*_batch(right.ndim - 2), "inner", *columns],
    ]
    yield from labelled(call, inputs, [*_batch(max(left.ndim, right.ndim) - 2), *rows, *columns], output)
    yield from _summed(call, inputs, "inner", output, _same_call(call))


@rule("addmm.default baddbmm.default")
def _addmm(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    batch = _batch(output.ndim - 2)
    result = [*batch, "rows", "columns"]
    addend = result[output.ndim - call.inputs[0].ndim :]
    return labelled(call, [addend, [*batch, "rows", "inner"], [*batch, "inner", "columns"]], result, output)


@rule("linear.default")
def _linear(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, weight, *bias = call.inputs
    if weight.ndim == 2:
        result = [*_batch(source.ndim - 1), "out"]
        inputs: list[Labels] = [
            [*result[:-1], "in"],
            ["out", "in"],
            *(result[output.ndim - each.ndim :] for each in bias),
        ]
        yield from labelled(call, inputs, result, output)
        if not bias:
            yield from _summed(call, inputs, "in", output, _same_call(call))


@rule("outer.default")
def _outer(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return labelled(call, ["i", "j"], "ij", output)


@rule("einsum.default")
def _einsum(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    inputs, result = einsum_labels(call["equation"], [tensor.ndim for tensor in call.inputs])
    repeated = {label for labels in inputs for label in labels if labels.count(label) > 1}
    for axis, label in zip(labelled(call, inputs, result, output), result, strict=True):
        if label not in repeated:
            yield axis
    for label in sorted({label for labels in inputs for label in labels} - {*result, *repeated}, key=str):
        yield from _summed(call, inputs, label, output, _same_call(call))


@rule("cdist.default")
def _cdist(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    left, right = call.inputs
    # By default more than 25 rows go through a matrix product, which rounds differently: pieces must agree.
    mode = call["compute_mode"] or (1 if max(output.shape[-2:]) > 25 else 2)

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, compute_mode=mode)

    inputs = [[*_batch(left.ndim - 2), "rows", "inner"], [*_batch(right.ndim - 2), "columns", "inner"]]
    return labelled(call, inputs, [*_batch(output.ndim - 2), "rows", "columns"], output, apply)
