"""The axes of our own kernels. Those of `attention` itself are with the other attentions'."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.infer import infer
from snugfit._graph.layouts import HALF
from snugfit._graph.values import instances
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._rules.contractions import add_into, linear_axes
from snugfit_meta_prop._rules.table import again, aten, broadcast, first_input, pointwise, rule

ours = torch.ops.snugfit


@rule([ours.keyed_mask.default])
def _keyed_mask(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return pointwise(call, output)


@rule([ours.linear.default])
def _linear(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return linear_axes(call, output)


@rule([ours.layer_norm.default])
def _layer_norm(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - 1))


def _of_scores(call: OpCall, result: TensorMetadata) -> Iterator[tuple[int, int, list[Along | None]]]:
    """For each batch axis and the queries: its place from the end, its size, and where the inputs have it."""
    key = 2 if "gradient" in call.named() else 1
    for from_end in range(-result.ndim, -1):
        places = [broadcast(tensor, from_end) for tensor in call.inputs]
        if from_end == -2:
            places[key : key + 2] = None, None
        yield from_end, result.shape[from_end], places


@rule([ours.attention_with_statistics.default, ours.attention_query_gradient.default])
def _by_query(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for from_end, size, places in _of_scores(call, output):
        yield Axis(size, places, Along(output.ndim + from_end))


@rule([ours.attention_key_value_gradients.default])
def _by_key(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for from_end, size, places in _of_scores(call, call["gradient"]):
        yield (
            _added_up(call, size, places)
            if from_end == -2
            else Axis(size, places, Along(output.ndim + from_end))
        )


@rule([ours.attention_bias_gradient.default])
def _by_bias(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for from_end, size, places in _of_scores(call, call["gradient"]):
        own = broadcast(output, from_end)
        yield _added_up(call, size, places) if own is None else Axis(size, places, own)


def _added_up(call: OpCall, size: int, places: list[Along | None]) -> Axis:
    outputs = list(instances(infer(call).output, TensorMetadata))

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        found = again(emit, call.op, named, wide=True)
        return found if len(outputs) > 1 else (found,)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        results = tuple(
            emit(aten._to_copy.default, total, dtype=output.dtype) if output.dtype in HALF else total
            for total, output in zip(state, outputs, strict=True)
        )
        return results if len(outputs) > 1 else results[0]

    state = [(each._replace(dtype=torch.promote_types(each.dtype, torch.float32)), 0.0) for each in outputs]
    return Axis(size, places, None, apply, Reduction(state, add_into, finish))


@rule([ours.weigh_labels.default])
def _weigh_labels(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield Axis(output.numel, [Along(0), Along(0), None][: len(call.inputs)], Along(0))


def _on_classes(emit: Emit, call: OpCall, named: dict[str, Any], part: Part, **changes: Any) -> Any:
    return again(emit, call.op, named, labels=emit(aten.sub.Tensor, named["labels"], part.start), **changes)


@rule([ours.cross_entropy_rows.default])
def _cross_entropy(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Along the classes, a running total is rescaled whenever a row's highest logit rises."""

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return _on_classes(emit, call, named, part, partial=True)

    def merge(emit: Emit, state: Sequence[Any], piece: Sequence[Any]) -> None:
        picked, highest, total = state
        raised = emit(aten.maximum.default, highest, piece[1])
        emit(aten.mul_.Tensor, total, emit(aten.exp.default, emit(aten.sub.Tensor, highest, raised)))
        exponent = emit(aten.add.Tensor, emit(aten.sub.Tensor, piece[1], raised), piece[2])
        emit(aten.add_.Tensor, total, emit(aten.exp.default, exponent))
        emit(aten.copy_.default, highest, raised)
        emit(aten.add_.Tensor, picked, piece[0])

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        first, highest, log_total = state[0], state[1], emit(aten.log.default, state[2])
        if not call["partial"]:
            first = emit(aten.add.Tensor, emit(aten.sub.Tensor, highest, first), log_total)
        return first, highest, log_total

    rows, classes = call["logits"].shape
    yield Axis(rows, [Along(0), Along(0)], Along(0))
    state = [(output, 0.0), (output, torch.finfo(output.dtype).min), (output, 0.0)]
    yield Axis(classes, [Along(1), None], None, apply, Reduction(state, merge, finish), positional=True)


@rule([ours.cross_entropy_gradient.default])
def _cross_entropy_gradient(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return _on_classes(emit, call, named, part)

    yield Axis(output.shape[0], [Along(0)] * 5, Along(0))
    yield Axis(output.shape[1], [Along(1), *[None] * 4], Along(1), apply, positional=True)
