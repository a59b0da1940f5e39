"""Where `dense_copy` goes, how it divides, what it costs, and its derivative."""

from collections.abc import Iterator
from typing import Any

import torch

from snugfit.plugin import Along, Axis, Cost, Derivative, Match, Op, OpCall, Rates, Rewrite, TensorMetadata
from snugfit_kernels._common.rules import LAUNCHES, Rules, is_contiguous, moving_seconds

aten, ours = torch.ops.aten, torch.ops.snugfit

# These start by making their input contiguous.
_COPY_FIRST = (aten.layer_norm.default, aten.softmax.int, aten.log_softmax.int)
# Below this, launching from Python takes longer than torch's copy does.
_SMALLEST_BYTES = 4 << 20


def _replace(match: Match) -> Any:
    node, source = match.node, match.value(match["source"])
    steps = [step for size, step in zip(source.shape, source.stride, strict=True) if size > 1]
    if source.device.type != "cuda" or match.roughly(source.nbytes) < _SMALLEST_BYTES or 1 not in steps[:-1]:
        return None
    if node.target not in _COPY_FIRST and not is_contiguous(match.value(node)):
        return None
    copy = match(ours.dense_copy.default, match["source"])
    return match(node.target, copy, *node.args[1:], **node.kwargs) if node.target in _COPY_FIRST else copy


def _axes(call: OpCall, result: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(result.shape):
        yield Axis(size, [Along(dim)], Along(dim))


def _cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    work = max(1.2 * moving_seconds(call, rates), LAUNCHES * rates.launch_seconds)
    return Cost(seconds=rates.kernel_seconds(work))


_DERIVATIVE = Derivative(lambda emit, named, saved, cotangents, wanted: cotangents)
REWRITE = Rewrite(Op([aten.clone.default, *_COPY_FIRST], ["source", ...]), _replace, stage="last")
RULES = {ours.dense_copy.default: Rules(_axes, _cost, lambda _: _DERIVATIVE)}
