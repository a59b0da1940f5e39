"""How a call of the operator divides, and what it costs."""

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
