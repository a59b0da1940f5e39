"""The temporaries of reductions, scans and sorts."""

from __future__ import annotations

from itertools import pairwise

import torch

from snugfit._graph.layouts import (
    HALF,
)
from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.copies import copies, wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry, operators

_WIDENS_HALF_ON_CPU = set(operators("mean linalg_vector_norm"))
_SUMS = set(operators("sum.default sum.dim_IntList"))
_WANTS_CONTIGUOUS = set(operators("max.default min.default aminmax"))
_WIDE_STATE = set(operators("var std var_mean std_mean argmax argmin max.dim min.dim aminmax"))
_MOST_BLOCKS = 2200
_FLATTENS = set(operators("argmax argmin"))
_KEEPS_DTYPE = set(operators("argmax argmin count_nonzero"))


def reduction_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    cuda = source.device.type == "cuda"
    converts = source.dtype != output.dtype and call.op not in _KEEPS_DTYPE
    if cuda and source.dtype in HALF and output.dtype == torch.float32:
        converts = False
    sizes = [source.numel * output.dtype.itemsize] * converts
    if call.op in _FLATTENS and call["dim"] is None:
        sizes += copies([source])
    if cuda:
        return sizes + _staging(call, output)
    if source.dtype in HALF and (call.op in _WIDENS_HALF_ON_CPU or (not converts and _sums_apart(call))):
        sizes += [4 * source.numel, 4 * output.numel]
    elif source.dtype in HALF:
        sizes += [4 * output.numel]
    return [*sizes, 16 * torch.get_num_threads(), *copies([source] * (call.op in _WANTS_CONTIGUOUS))]


def _sums_apart(call: OpCall) -> bool:
    """Whether this is a sum over dimensions that do not merge into one."""
    if call.op not in _SUMS:
        return False
    source = call.inputs[0]
    dims = call.named().get("dim") or range(source.ndim)
    spans = sorted(
        (source.stride[dim], source.shape[dim]) for dim in dims if source.ndim and source.shape[dim] > 1
    )
    return any(step * size != outer for (step, size), (outer, _) in pairwise(spans))


def _staging(call: OpCall, output: TensorMetadata) -> list[int]:
    """CUDA blocks that share an output meet in a buffer, once each thread has 256 values to reduce."""
    source, dims = call.inputs[0], call.named().get("dim")
    count, state = (
        source.numel // max(output.numel, 1),
        32 if call.op in _WIDE_STATE else max(wide_itemsize(output), 4),
    )
    innermost = min(
        range(source.ndim), key=lambda dim: (source.shape[dim] < 2, source.stride[dim]), default=0
    )
    if not dims or innermost in [dim % source.ndim for dim in ([dims] if isinstance(dims, int) else dims)]:
        return [state * (output.numel + 2 * _MOST_BLOCKS + source.numel // 8192), 4 * output.numel] * (
            count >= 8192
        )
    # Threads of a block hold different outputs, and the buffer has a slot for each of them, for each output.
    width = min(1 << (output.numel - 1).bit_length(), 128)
    height = max(512 // width, 4)
    blocks = min(
        -(-count // (16 * height)), max(_MOST_BLOCKS * width // max(output.numel, 1), count // 1024) + 1
    )
    return [state * output.numel * width * blocks, 4 * output.numel] * (count >= 256 * height and blocks > 1)


@entry(TEMPORARIES, "sort.default sort.stable")
def _sort(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    length = source.shape[call["dim"]] if source.ndim else 1
    if source.device.type == "cuda" and (length > 4096 or not is_contiguous(source)):
        return [source.nbytes] * 4 + [8 * source.numel] * 4 + [1 << 16]
    radix = source.ndim == 1 and not source.dtype.is_floating_point
    return [8 * length, *[source.nbytes, 8 * source.numel] * radix]


@entry(TEMPORARIES, "topk.default")
def _topk(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    if source.device.type != "cuda" or not source.ndim:
        return []
    # A radix select keeps 256 counters for each block of a row; then the results are sorted.
    rows = source.numel // max(source.shape[call["dim"]], 1)
    blocks = rows + max(source.numel // 16384, min(source.numel // 1024, _MOST_BLOCKS))
    counters = (blocks * 530 + rows * 1060) * (source.numel >= 200 * rows)
    return [*copies([source]), counters, *[outputs[1].nbytes] * (8 if call["k"] > 4096 else 0)]


@entry(TEMPORARIES, "cumsum.default cumprod.default")
def _scan(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    states = [source.numel // 16 + 4096] * (source.device.type == "cuda")
    return (
        [output.nbytes] * (source.dtype != output.dtype)
        + copies([source] * (source.device.type == "cuda"))
        + states
    )


@entry(TEMPORARIES, "logsumexp.default")
def _logsumexp(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    whole = [source.numel * output.dtype.itemsize] * (1 + (source.dtype != output.dtype))
    return [*whole, *[output.numel * wide_itemsize(output)] * 4, *reduction_temporaries(call, outputs)]
