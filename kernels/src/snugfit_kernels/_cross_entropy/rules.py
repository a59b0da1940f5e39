"""Cross-entropy's axes, costs and derivative."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit.plugin import Along, Axis, Cost, Derivative, OpCall, Part, Rates, Reduction, TensorMetadata
from snugfit_kernels._common.rules import BLOCK_LAUNCHES, LAUNCHES, Rules, again, moving_seconds
from snugfit_kernels._cross_entropy.operator import cross_entropy_workspace, weighing_workspace

aten, ours = torch.ops.aten, torch.ops.snugfit


def _weighing_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield Axis(output.numel, [Along(0), Along(0), None][: len(call.inputs)], Along(0))


def _on_classes(call: OpCall, emit: Any, named: dict[str, Any], part: Part, **changes: Any) -> Any:
    return again(emit, call.op, named, labels=emit(aten.sub.Tensor, named["labels"], part.start), **changes)


def _axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Along the classes, a running total is rescaled whenever a row's highest logit rises."""

    apply = partial(_on_classes, call, partial=True)

    def merge(emit: Any, state: Sequence[Any], piece: Sequence[Any]) -> None:
        picked, highest, total = state
        raised = emit(aten.maximum.default, highest, piece[1])
        emit(aten.mul_.Tensor, total, emit(aten.exp.default, emit(aten.sub.Tensor, highest, raised)))
        exponent = emit(aten.add.Tensor, emit(aten.sub.Tensor, piece[1], raised), piece[2])
        emit(aten.add_.Tensor, total, emit(aten.exp.default, exponent))
        emit(aten.copy_.default, highest, raised)
        emit(aten.add_.Tensor, picked, piece[0])

    def finish(emit: Any, state: Sequence[Any]) -> Any:
        first, highest, log_total = state[0], state[1], emit(aten.log.default, state[2])
        if not call["partial"]:
            first = emit(aten.add.Tensor, emit(aten.sub.Tensor, highest, first), log_total)
        return first, highest, log_total

    rows, classes = call["logits"].shape
    yield Axis(rows, [Along(0), Along(0)], Along(0))
    state = [(output, 0.0), (output, torch.finfo(output.dtype).min), (output, 0.0)]
    yield Axis(classes, [Along(1), None], None, apply, Reduction(state, merge, finish), positional=True)


def _gradient_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield Axis(output.shape[0], [Along(0)] * 5, Along(0))
    yield Axis(
        output.shape[1], [Along(1), *[None] * 4], Along(1), partial(_on_classes, call), positional=True
    )


def _cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    logits, is_gradient = call["logits"], result.ndim == 2
    size = cross_entropy_workspace(logits.shape, logits.dtype, is_gradient, logits.device.type)
    flops, moving = 5 * logits.numel, moving_seconds(call, rates, size)
    if logits.device.type == "cuda":
        # One program takes a whole row through the forward, so few rows leave most of the card idle.
        busy = 1 if is_gradient else min(max(result.numel, 1) / (2 * rates.tiles), 1)
        work = max(1.2 * moving / busy, LAUNCHES * rates.launch_seconds)
    else:
        work = moving + 8 * flops / rates.fp32_flops + BLOCK_LAUNCHES / 2 * rates.launch_seconds
    return Cost(flops, size, rates.kernel_seconds(work))


def _weighing_cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    size = weighing_workspace(result.numel, result.device.type)
    return Cost(
        0, size, rates.kernel_seconds(moving_seconds(call, rates, size) + 2 * LAUNCHES * rates.launch_seconds)
    )


def _backward(emit: Any, named: dict[str, Any], results: Any, cotangents: Any, wanted: Any) -> list[Any]:
    """The statistics are for the backward alone, and pass no gradient on."""
    operands = named["logits"], named["labels"], *results[1:], cotangents[0], named["on"], named["off"]
    return [cotangents[0] and emit(ours.cross_entropy_gradient.default, *operands), None]


def _weighing_backward(
    emit: Any, named: dict[str, Any], result: Any, cotangents: Any, wanted: Any
) -> list[Any]:
    if any(wanted[1:]):
        raise RuntimeError("A cross-entropy is not differentiable with respect to its class weights.")
    return [again(emit, ours.weigh_labels.default, named, values=cotangents[0]), *[None] * (len(wanted) - 1)]


RULES = {
    ours.cross_entropy_rows.default: Rules(
        _axes, _cost, lambda call: None if call["partial"] else Derivative(_backward)
    ),
    ours.cross_entropy_gradient.default: Rules(_gradient_axes, _cost),
    ours.weigh_labels.default: Rules(
        _weighing_axes, _weighing_cost, lambda _: Derivative(_weighing_backward)
    ),
}
