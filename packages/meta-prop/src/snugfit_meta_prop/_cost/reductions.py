"""The temporaries of reductions, scans and sorts."""

from __future__ import annotations

import math
from itertools import pairwise

import torch

from snugfit._graph.layouts import HALF
from snugfit._graph.values import dense_strides, is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.copies import copies, perhaps, wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Guess, Outputs, Perhaps
from snugfit_meta_prop._operators import entry, operators

_WIDENS_HALF_ON_CPU = set(operators("mean linalg_vector_norm"))
_SUMS = set(operators("sum.default sum.dim_IntList"))
_WANTS_CONTIGUOUS = set(operators("max.default min.default aminmax"))
_WIDE_STATE = set(operators("var std var_mean std_mean argmax argmin max.dim min.dim aminmax"))
_MOST_BLOCKS = 2200
_FLATTENS = set(operators("argmax argmin"))
_KEEPS_DTYPE = set(operators("argmax argmin var std var_mean std_mean"))
_TESTS = set(operators("any all"))


def reduction_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    cuda, named = source.device.type == "cuda", call.named()
    if source.dtype.is_complex and not output.dtype.is_complex:  # It may work on the parts or the magnitudes.
        whole = 2 * source.numel * output.dtype.itemsize
        return perhaps(
            [
                *[whole] * (3 if named.get("dtype") else 1),
                *[output.nbytes] * 4,
                *_staging(call, output) * cuda,
            ]
        )
    converts = source.dtype != output.dtype and call.op not in _KEEPS_DTYPE
    if cuda and (call.op in _TESTS or (source.dtype in HALF and output.dtype == torch.float32)):
        converts = False
    sizes = [source.numel * output.dtype.itemsize] * converts
    if named.get("dim") is None and (call.op in _FLATTENS or call.op in _WANTS_CONTIGUOUS):
        sizes += perhaps(copies([source])) if call.op in _FLATTENS else copies([source])
    if cuda:
        return sizes + perhaps(_staging(call, output))
    if source.dtype in HALF and (call.op in _WIDENS_HALF_ON_CPU or (not converts and _sums_apart(call))):
        widened = [4 * source.numel, 4 * output.numel]
        sizes += perhaps(widened) if "ord" in named else widened
    elif source.dtype in HALF and call.op in _SUMS:
        sizes += [Perhaps(4 * output.numel)]
    return [*sizes, 16 * torch.get_num_threads()]


@entry(TEMPORARIES, "norm.ScalarOpt_dim")
def _old_norm(call: OpCall, outputs: Outputs) -> list[int]:
    return perhaps([*reduction_temporaries(call, outputs), 2 * outputs[0].nbytes])


@entry(TEMPORARIES, "count_nonzero")
def _count_nonzero(call: OpCall, outputs: Outputs) -> list[int]:
    """It sums a mask, as int64. Only the CPU's count of all elements has a kernel of its own."""
    source, dims = call.inputs[0], call["dim"]
    if source.device.type == "cpu" and dims in (None, [], ()):
        return [8 * torch.get_num_threads()]
    mask = [source.numel] * (source.dtype != torch.bool)
    dense = OpCall(call.op, (source._replace(stride=dense_strides(source.shape)), dims))
    staging = max(_staging(call, outputs[0]), _staging(dense, outputs[0]), key=sum) * (
        source.device.type == "cuda"
    )
    return [*mask, 8 * source.numel, *perhaps([source.numel - sum(mask), *staging])]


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
    dims = [dims] if isinstance(dims, int) else dims
    count, state = (
        source.numel // max(output.numel, 1),
        32 if call.op in _WIDE_STATE else max(wide_itemsize(output), source.dtype.itemsize),
    )
    innermost = min(
        range(source.ndim), key=lambda dim: (source.shape[dim] < 2, source.stride[dim]), default=0
    )
    if not dims or innermost in [dim % max(source.ndim, 1) for dim in dims]:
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
        return perhaps([source.nbytes] * 4 + [8 * source.numel] * 4 + [1 << 16])
    radix = source.ndim == 1 and not source.dtype.is_floating_point
    return [8 * length, *perhaps([source.nbytes, 8 * source.numel]) * radix]


@entry(TEMPORARIES, "topk.default")
def _topk(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    if source.device.type != "cuda" or not source.ndim:
        return []
    # A radix select keeps 256 counters for each block of a row; then the results are sorted.
    rows = source.numel // max(source.shape[call["dim"]], 1)
    blocks = rows + max(source.numel // 16384, min(source.numel // 1024, _MOST_BLOCKS))
    counters = (blocks * 530 + rows * 1060) * (source.numel >= 200 * rows)
    return [*copies([source]), *perhaps([counters, *[outputs[1].nbytes] * (8 if call["k"] > 4096 else 0)])]


@entry(TEMPORARIES, "cumsum.default cumprod.default")
def _scan(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    on_cuda = [source.numel // 16 + 4096, *[output.nbytes] * (not is_contiguous(source))]
    return [output.nbytes] * (source.dtype != output.dtype) + perhaps(on_cuda) * (
        source.device.type == "cuda"
    )


@entry(TEMPORARIES, "quantile nanquantile")
def _quantile(call: OpCall, outputs: Outputs) -> list[int]:
    """It sorts, or in newer versions selects."""
    source = call.inputs[0]
    return [Guess(3 * source.numel * (source.dtype.itemsize + 8)), Guess(8 * outputs[0].nbytes)]


@entry(TEMPORARIES, "bucketize searchsorted")
def _search(call: OpCall, outputs: Outputs) -> list[int]:
    """Both sides become contiguous, and of one dtype."""
    is_mixed = len({each.dtype for each in call.inputs[:2]}) > 1
    return [*copies(call.inputs), *perhaps(8 * each.numel for each in call.inputs[:2]) * is_mixed, 512]


@entry(TEMPORARIES, "_fft_c2c _fft_r2c _fft_c2r")
def _fourier(call: OpCall, outputs: Outputs) -> list[int]:
    """The libraries may copy either side. cuFFT pads a length with a large prime factor to a power of two."""
    largest = max(call.inputs[0].nbytes, outputs[0].nbytes)
    if outputs[0].device.type == "cpu":
        return perhaps([largest] * 3)
    signal = max(call.inputs[0], outputs[0], key=lambda each: (not each.dtype.is_complex, each.numel))
    is_smooth = all(math.gcd(signal.shape[dim], 210**32) == signal.shape[dim] for dim in call["dim"])
    return perhaps([largest] * 3) if is_smooth else [Guess(largest)] * 8


@entry(TEMPORARIES, "logsumexp.default")
def _logsumexp(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    whole = source._replace(dtype=output.dtype, stride=dense_strides(source.shape))
    summed = (OpCall(torch.ops.aten.sum.dim_IntList, (each, call["dim"])) for each in (source, whole))
    summing = max((reduction_temporaries(each, outputs) for each in summed), key=sum)
    converted = [whole.nbytes] * (source.dtype != output.dtype)
    return [whole.nbytes, *converted, *perhaps([*[output.numel * wide_itemsize(output)] * 4, *summing])]
