"""Losses: each piece gives the sum of its rows' losses and of their weights, and they are divided once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.layouts import HALF
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._rules.contractions import add_into
from snugfit_meta_prop._rules.table import again, aten, broadcast, pointwise, rule

_NONE, _MEAN = 0, 1


def _totalled(
    call: OpCall,
    output: TensorMetadata,
    size: int,
    inputs: Sequence[Along | None],
    divisor: int | Callable[[Emit, dict[str, Any]], Any],
) -> Axis:
    """`divisor` is that of a mean: a count, or a function that gives each row's weight."""
    wide = torch.float32 if output.dtype in HALF else output.dtype
    mean = call["reduction"] == _MEAN

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        rows = [again(emit, call.op, named, reduction=_NONE)]
        if mean and callable(divisor):
            rows.append(divisor(emit, named))
        return tuple(emit(aten.sum.default, each, dtype=wide) for each in rows)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        total = (
            emit(aten.div.Tensor, state[0], state[1] if callable(divisor) else divisor) if mean else state[0]
        )
        return emit(aten._to_copy.default, total, dtype=output.dtype)

    state = [(output._replace(dtype=torch.float64), 0.0)] * (1 + (mean and callable(divisor)))
    return Axis(size, inputs, None, apply, Reduction(state, add_into, finish))


@rule("cross_entropy_loss.default nll_loss_nd.default nll_loss.default")
def _classification(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    scores, target, *weight = call.inputs
    soft = target.dtype.is_floating_point

    def row_weights(emit: Emit, named: dict[str, Any]) -> Any:
        counted = emit(aten.ne.Scalar, named["target"], named["ignore_index"])
        if not weight:
            return counted
        classes = emit(
            aten._to_copy.default, emit(aten.mul.Tensor, named["target"], counted), dtype=torch.int64
        )
        return emit(aten.mul.Tensor, emit(aten.index.Tensor, named["weight"], [classes]), counted)

    if scores.ndim < 2:
        return
    for at, dim in enumerate((0, *range(2, scores.ndim))):
        inputs = [Along(dim), Along(dim if soft else at), *[None] * len(weight)]
        if call["reduction"] == _NONE:
            yield Axis(scores.shape[dim], inputs, Along(at))
        else:
            divisor = scores.numel // scores.shape[1] if soft else row_weights
            yield _totalled(call, output, scores.shape[dim], inputs, divisor)


@rule("mse_loss.default l1_loss.default smooth_l1_loss.default huber_loss.default kl_div.default")
@rule("binary_cross_entropy.default binary_cross_entropy_with_logits.default")
def _elementwise(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    if call["reduction"] == _NONE:
        yield from pointwise(call, output)
        return
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in call.inputs))
    for dim, size in enumerate(shape if shape.numel() else ()):
        inputs = [broadcast(tensor, dim - len(shape)) for tensor in call.inputs]
        yield _totalled(call, output, size, inputs, shape.numel())
