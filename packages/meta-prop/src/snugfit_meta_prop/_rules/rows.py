"""Operators that work along some dimensions, and treat the others as a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from snugfit._graph.axes import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._rules.table import again, dims_of, first_input, rule


@rule("softmax.int log_softmax.int _softmax.default _log_softmax.default cumsum.default cumprod.default")
@rule("logcumsumexp.default sort.default sort.stable argsort.default argsort.stable glu.default")
def along_one_dim(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, set(range(output.ndim)) - set(dims_of(call["dim"], output.ndim)))


@rule("layer_norm.default rms_norm.default")
def _over_last_dims(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - len(call["normalized_shape"])))


def _channels(call: OpCall, output: TensorMetadata) -> Axis:
    return Axis(output.shape[1], [Along(1), *[Along(0)] * (len(call.inputs) - 1)], Along(1))


@rule("batch_norm.default")
def _batch_norm(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield _channels(call, output)
    if not call["training"]:
        yield from first_input(call, output, set(range(output.ndim)) - {1})


@rule("instance_norm.default")
def _instance_norm(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield _channels(call, output)
    yield from first_input(call, output, [0])


@rule("group_norm.default")
def _group_norm(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, num_groups=part.stop - part.start)

    yield from first_input(call, output, [0])
    width = output.shape[1] // call["num_groups"]
    weights = [Along(0, inner=width)] * (len(call.inputs) - 1)
    yield Axis(call["num_groups"], [Along(1, inner=width), *weights], Along(1, inner=width), apply)


@rule("prelu.default")
def _prelu(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    shared = call.inputs[1].numel == 1
    yield from first_input(call, output, (dim for dim in range(output.ndim) if shared or dim != 1))
    if not shared:
        yield _channels(call, output)
