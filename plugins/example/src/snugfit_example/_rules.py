"""How a call of the operator divides, and what it costs."""

from typing import Any

import torch

from snugfit.plugin import Along, Axis, Cost, OpCall, Reduction, TensorMetadata

aten = torch.ops.aten


def axes(call: OpCall) -> list[Axis]:
    points, centres = call.inputs
    (rows, features), columns = points.shape, centres.shape[0]
    total = TensorMetadata((rows, columns), (columns, 1), points.dtype, points.device)
    summed = Reduction(
        state=[(total, 0)],
        merge=lambda emit, state, partial: emit(aten.add_.Tensor, state[0], partial[0]),
        finish=lambda emit, state: state[0],
    )
    return [
        # Some of the points and all of the centres give some of the rows.
        Axis(rows, inputs=[Along(0), None], output=Along(0)),
        Axis(columns, inputs=[None, Along(0)], output=Along(1)),
        # Some of the features give a part of every distance.
        Axis(
            features,
            inputs=[Along(1), Along(1)],
            output=None,
            apply=lambda emit, named, part: (emit(call.op, named["points"], named["centres"]),),
            reduction=summed,
        ),
    ]


def cost(call: OpCall) -> Cost:
    points, centres = call.inputs
    pairs = points.shape[0] * centres.shape[0]
    return Cost(flops=3 * pairs * points.shape[1], temporary_bytes=pairs * points.dtype.itemsize)


def backward(emit: Any, named: dict[str, Any], saved: Any, cotangents: Any, wanted: Any) -> list[Any]:
    """Its three-dimensional tensors are made a piece at a time, if the budget needs that."""
    rows, columns = emit.value(cotangents[0]).shape
    column = emit(aten.reshape.default, named["points"], [rows, 1, emit.value(named["points"]).shape[1]])
    differences = emit(aten.sub.Tensor, column, named["centres"])
    weights = emit(aten.reshape.default, cotangents[0], [rows, columns, 1])
    terms = emit(aten.mul.Tensor, emit(aten.sign.default, differences), weights)
    of_points, of_centres = (emit(aten.sum.dim_IntList, terms, [dim]) for dim in (1, 0))
    return [of_points, emit(aten.neg.default, of_centres)]
