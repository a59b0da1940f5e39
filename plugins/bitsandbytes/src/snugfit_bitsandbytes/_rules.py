"""The kernels: products with a packed weight, and the packing and unpacking around them."""

import math
from collections.abc import Callable

import torch

from snugfit.plugin import Along, Axis, Cost, OpCall, Rates, TensorMetadata

_FLOAT, _INDEX = 4, 8
# On a CPU, larger blocks and odd rows are unpacked by PyTorch's operators rather than by a kernel.
_LARGEST_CPU_BLOCK = 1024


def _rows(call: OpCall) -> list[Axis]:
    """Each row of the input meets the whole weight."""
    source, *others = call.inputs
    whole = [None] * len(others)
    return [
        Axis(size, [Along(dim), *whole], Along(dim)) for dim, size in enumerate(source.shape[:-1]) if size > 1
    ]


def _unpacking_bytes(shape: list[int], scales: TensorMetadata, block: int) -> int:
    """Besides the result. The operators hold the codes, those as indices, and two tensors of floats."""
    has_kernel = scales.device.type == "cuda" or (
        scales.device.type == "cpu" and block <= _LARGEST_CPU_BLOCK and shape[-1] % 2 == 0
    )
    widened = scales.numel * _FLOAT * (scales.dtype != torch.float32)
    return widened + (0 if has_kernel else math.prod(shape) * (3 * _FLOAT + _INDEX))


def _unpack_4bit(call: OpCall, rates: Rates) -> Cost:
    temporary = _unpacking_bytes(call["shape"], call["absmax"], call["blocksize"])
    return Cost(temporary_bytes=temporary, doubtful_bytes=temporary)


def _unpack_8bit(call: OpCall, rates: Rates) -> Cost:
    source = call["A"]
    has_kernel = source.device.type in ("cpu", "cuda") and call["dtype"] != torch.float64
    temporary = source.nbytes if has_kernel else source.numel * (3 * _FLOAT + _INDEX)
    return Cost(temporary_bytes=temporary, doubtful_bytes=temporary)


def _product(call: OpCall, rates: Rates) -> Cost:
    """For all but a few rows it unpacks the whole weight, and then calls `linear`."""
    source, (columns, inner) = call["A"], call["shapeB"]
    rows, size = math.prod(source.shape[:-1]), source.dtype.itemsize
    weight, result = columns * inner * size, rows * columns * size
    scales = call["absmax_8bit"].numel * 2 * _FLOAT if call["absmax_8bit"] is not None else 0
    # `linear` copies an input that has gaps, and then adds the bias apart.
    copies = 0 if _is_contiguous(source) else source.nbytes + result * (call["bias"] is not None)
    # oneDNN repacks its operands in half precision, and sums in float32.
    repacked = (weight + source.nbytes + 2 * result) * (source.device.type == "cpu" and size < _FLOAT)
    unpacking = _unpacking_bytes(call["shapeB"], call["absmax"], call["blocksize"])
    temporary = scales + weight + max(unpacking, copies + repacked)
    flops = 2 * rows * columns * inner
    speed = (rates.half_flops if size < _FLOAT else rates.fp32_flops) * rates.busy_share(1, rows, columns)
    moving = (source.nbytes + result + weight) / rates.bytes_per_second
    seconds = rates.kernel_seconds(weight / rates.bytes_per_second)
    seconds += rates.kernel_seconds(max(flops / speed, moving))
    doubtful = temporary - weight * (source.device.type == "cpu")
    return Cost(flops, temporary, seconds, doubtful)


def _pack_rows(call: OpCall, rates: Rates) -> Cost:
    """Off CUDA the rows are scaled in float32, and then rounded."""
    source = call["A"]
    temporary = (
        source.nbytes if source.device.type == "cuda" else (3 * source.numel + source.shape[0] * 4) * _FLOAT
    )
    return Cost(temporary_bytes=temporary, doubtful_bytes=temporary)


def _product_8bit(call: OpCall, rates: Rates) -> Cost:
    """It sums in int32 and then scales. Without an integer kernel, both operands are widened first."""
    source, weight = call["A"], call["B"]
    results, is_cuda = math.prod(source.shape[:-1]) * weight.shape[0], source.device.type == "cuda"
    widened = (source.numel + weight.numel) * _FLOAT * (not is_cuda or source.shape[-1] % 4 != 0)
    temporary = widened + results * _FLOAT * (2 if is_cuda else 4)
    return Cost(2 * results * source.shape[-1], temporary, doubtful_bytes=temporary - results * _FLOAT)


def _is_contiguous(tensor: TensorMetadata) -> bool:
    return torch.empty_strided(tensor.shape, tensor.stride, device="meta").is_contiguous()


AXES: dict[str, Callable[[OpCall], list[Axis]]] = {"bitsandbytes::gemm_4bit": _rows}
COSTS: dict[str, Callable[[OpCall, Rates], Cost]] = {
    "bitsandbytes::gemm_4bit": _product,
    "bitsandbytes::int8_scaled_mm": _product_8bit,
    "bitsandbytes::int8_vectorwise_quant": _pack_rows,
    "bitsandbytes::dequantize_4bit": _unpack_4bit,
    "bitsandbytes::dequantize_blockwise": _unpack_8bit,
}
