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
from snugfit_meta_prop._tables.costs import BEYOND_TRACED, TEMPORARIES, Guess, Outputs, copies, perhaps
from snugfit_meta_prop._tables.derivatives import Gradients, Linearised, Site, derivative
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


@entry(TEMPORARIES, "repeat_interleave.Tensor")
def _repeats_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It scans the counts as int64."""
    counts = call.inputs[0]
    scan = [8 * counts.numel] * (1 if counts.dtype is torch.int64 else 2)
    return perhaps([*copies([counts]), *scan, *[counts.numel // 16 + 4096] * (counts.device.type == "cuda")])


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


@entry(TEMPORARIES, "histc.default")
def _histogram_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """CUDA's finds the smallest and the largest value first, in a contiguous copy."""
    return perhaps([8, 8, *copies(call.inputs)]) if outputs[0].device.type == "cuda" else None


@derivative("cumprod.default")
def _running_product(site: Site) -> Linearised | None:
    """For tensors with no data, torch 2.11 gives a formula with operators for each index of the dimension."""
    emit, value, (given,), dim = site.emit, site.call.inputs[0], site.inputs, site.call["dim"]
    dtype = site.call["dtype"] or value.dtype
    if not value.ndim or dtype.is_complex != value.dtype.is_complex:
        return None

    def pull_back(cotangents: Gradients) -> Gradients:
        source = emit(aten.conj_physical.default, given) if dtype.is_complex else given
        source = source if dtype == value.dtype else emit(aten._to_copy.default, source, dtype=dtype)
        # With the first zero as 1, the products from there on are that zero's derivatives.
        is_zero = emit(aten.eq.Scalar, source, 0)
        zeros_so_far = emit(aten.cumsum.default, is_zero, dim, dtype=torch.int32)
        is_first = emit(aten.logical_and.default, is_zero, emit(aten.eq.Scalar, zeros_so_far, 1))
        products = emit(aten.cumprod.default, emit(aten.masked_fill.Scalar, source, is_first, 1), dim)
        terms, is_past = emit(aten.mul.Tensor, products, cotangents[0]), emit(aten.gt.Scalar, zeros_so_far, 0)
        before = from_the_end(emit(aten.masked_fill.Scalar, terms, is_past, 0))
        before = emit(aten.masked_fill.Scalar, emit(aten.div.Tensor, before, source), is_past, 0)
        found = emit(aten.where.self, is_first, from_the_end(terms), before)
        return [found if dtype == value.dtype else emit(aten._to_copy.default, found, dtype=value.dtype)]

    def from_the_end(terms: Any) -> Any:
        sums = emit(aten.cumsum.default, emit(aten.flip.default, terms, [dim]), dim)
        return emit(aten.flip.default, sums, [dim])

    return Linearised(site.forward(), pull_back)


@entry(BEYOND_TRACED, "cumprod.default linalg_vander.default")
def _with_zeros(call: OpCall, largest: TensorMetadata) -> int:
    """Where there is a zero, torch 2.11 took 8.2 times its float32 input more than where there is none."""
    return 10 * largest.numel * max(largest.dtype.itemsize, 4)
