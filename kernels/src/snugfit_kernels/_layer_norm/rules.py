"""Where `layer_norm` goes, how it divides, and what it costs."""

from collections.abc import Iterator
from typing import Any

import torch

from snugfit.plugin import Along, Axis, Cost, Match, Op, OpCall, Rates, Rewrite, TensorMetadata
from snugfit_kernels._common.rules import LAUNCHES, Rules, moving_seconds, on_meta
from snugfit_kernels._layer_norm.operator import has_layer_norm_kernel, layer_norm_workspace

aten, ours = torch.ops.aten, torch.ops.snugfit

# With fewer rows, launching from Python takes longer than torch's kernel does.
_FEWEST_ROWS = 8192


def _replace(match: Match) -> Any:
    source = match.value(match["input"])
    dtypes = {match.value(each).dtype for each in match.node.all_input_nodes}
    width = source.shape[-1]
    if len(match["shape"]) != 1 or match.roughly(source.numel) < _FEWEST_ROWS * width:
        return None
    if not has_layer_norm_kernel(width, dtypes, source.device.type):
        return None
    return match(ours.layer_norm.default, match["input"], match["weight"], match["bias"], match["eps"])


def _axes(call: OpCall, result: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(result.shape[:-1]):
        yield Axis(size, [Along(dim), *[None] * (len(call.inputs) - 1)], Along(dim))


def _cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    size = layer_norm_workspace([on_meta(each) for each in call.inputs], result.device.type)
    work = max(1.1 * moving_seconds(call, rates, size), LAUNCHES * rates.launch_seconds)
    return Cost(5 * result.numel, size, rates.kernel_seconds(work))


_PATTERN = Op([aten.layer_norm.default], ["input", "shape", "weight", "bias", "eps", ...])
REWRITE = Rewrite(_PATTERN, _replace, stage="inference", with_inductor=False)
RULES = {ours.layer_norm.default: Rules(_axes, _cost)}
