"""Sorts, scans and searches: operators that need all of one dimension."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from snugfit.internal.layouts import is_contiguous
from snugfit.internal.operators import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._ops.reductions import MOST_BLOCKS, extreme_value
from snugfit_meta_prop._ops.softmax import along_one_dim
from snugfit_meta_prop._tables.axes import rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Guess, Outputs, copies, perhaps
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


@rule("topk.default")
def _topk_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield from along_one_dim(call, output)
    source, largest, k = call.inputs[0], call["largest"], call["k"]
    if not source.ndim or not call["sorted"]:
        return
    dim = call["dim"] % source.ndim

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        values, order = emit(aten.sort.stable, named["self"], stable=True, dim=dim, descending=largest)
        return values, emit(aten.add.Tensor, order, part.start)

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        # The newcomers stand first, so that on a tie they displace the values that the state began with.
        values, indices = (
            emit(aten.cat.default, [emit(aten.slice.Tensor, new, dim, 0, k), best], dim)
            for best, new in zip(state, partial, strict=True)
        )
        values, order = emit(aten.sort.stable, values, stable=True, dim=dim, descending=largest)
        emit(aten.copy_.default, state[0], emit(aten.slice.Tensor, values, dim, 0, k))
        chosen = emit(aten.gather.default, indices, dim, emit(aten.slice.Tensor, order, dim, 0, k))
        emit(aten.copy_.default, state[1], chosen)

    loses = (
        math.nan if source.dtype.is_floating_point and not largest else extreme_value(source.dtype, largest)
    )
    state = [(output, loses), (output._replace(dtype=torch.int64), 0)]
    reduction = Reduction(state, merge, lambda emit, state: tuple(state))
    yield Axis(source.shape[dim], [Along(dim)], None, apply, reduction, positional=True)


@entry(TEMPORARIES, "sort.default sort.stable")
def _sort_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    length = source.shape[call["dim"]] if source.ndim else 1
    if source.device.type == "cuda" and (length > 4096 or not is_contiguous(source)):
        return perhaps([source.nbytes] * 4 + [8 * source.numel] * 4 + [source.numel // 2 + (1 << 17)])
    radix = source.ndim == 1 and not source.dtype.is_floating_point
    return [8 * length, *perhaps([source.nbytes, 8 * source.numel]) * radix]


@entry(TEMPORARIES, "topk.default")
def _topk_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    if source.device.type != "cuda" or not source.ndim:
        return []
    # A radix select keeps 256 counters for each block of a row; then the results are sorted.
    rows = source.numel // max(source.shape[call["dim"]], 1)
    blocks = rows + max(source.numel // 16384, min(source.numel // 1024, MOST_BLOCKS))
    counters = (blocks * 530 + rows * 1060) * (source.numel >= 200 * rows)
    return [*copies([source]), *perhaps([counters, *[outputs[1].nbytes] * (8 if call["k"] > 4096 else 0)])]


@entry(TEMPORARIES, "cumsum.default cumprod.default")
def _scan_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    on_cuda = [source.numel // 16 + 4096, *[output.nbytes] * (not is_contiguous(source))]
    return [output.nbytes] * (source.dtype != output.dtype) + perhaps(on_cuda) * (
        source.device.type == "cuda"
    )


@entry(TEMPORARIES, "quantile nanquantile")
def _quantile_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It sorts, or in newer versions selects."""
    source = call.inputs[0]
    return [Guess(3 * source.numel * (source.dtype.itemsize + 8)), Guess(8 * outputs[0].nbytes)]


@entry(TEMPORARIES, "bucketize searchsorted")
def _search_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Both sides become contiguous, and of one dtype."""
    is_mixed = len({each.dtype for each in call.inputs[:2]}) > 1
    return [*copies(call.inputs), *perhaps(8 * each.numel for each in call.inputs[:2]) * is_mixed, 512]
