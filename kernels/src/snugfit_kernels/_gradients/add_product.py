"""The operator `snugfit::add_product_`: `total += left @ right`, for half precision and a float32 total.

The operands are matrices, or stacks of equally many. No partial result is made, and none is rounded.
"""

import math

import torch
from torch import Tensor

from snugfit_kernels._common.alignment import aligned_parts
from snugfit_kernels._common.operator import block_limit_bytes, blocks_of, define, shaped
from snugfit_kernels._common.sizes import HALF_DTYPES, Sizes, allocated_bytes
from snugfit_kernels._common.switch import capabilities

_DEPTH = 256  # of a block: enough to pay for reading and writing its part of the total


def add_product_twin(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.add_(left.float() @ right.float())


def cublas_widens(dtype: torch.dtype, device_type: str) -> bool:
    """Whether torch's `out_dtype` serves. With no card, plan for a recent one."""
    if device_type != "cuda" or torch.version.hip is not None:
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return all(each >= (8, 0) for each in capabilities())


def widening_workspace(left: Sizes, right: Sizes, device_type: str) -> int:
    """The bytes taken for operands of these shapes, unless `cublas_widens`."""
    counts = _buffer_counts(_block(_extent(left, right), device_type))
    return sum(allocated_bytes(count, torch.float32, device_type) for count in counts)


def _extent(left: Sizes, right: Sizes) -> Sizes:
    """Matrices, rows, depth and columns."""
    return math.prod(left[:-2]), *left[-2:], right[-1]


def _block(extent: Sizes, device_type: str) -> Sizes:
    matrices, rows, depth, columns = (max(size, 1) for size in extent)
    most = block_limit_bytes(device_type) // 4
    lines = most // min(depth, _DEPTH)
    rows = min(rows, max(lines // 2, lines - columns))
    columns = min(columns, lines - rows)
    depth = min(depth, most // (rows + columns))
    return min(matrices, most // (depth * (rows + columns))), rows, depth, columns


def _buffer_counts(block: Sizes) -> tuple[int, int]:
    matrices, rows, depth, columns = block
    return matrices * rows * depth, matrices * depth * columns


def _widened(part: Tensor, buffer: Tensor) -> Tensor:
    """A copy that lies the same way round, as transposing is slow."""
    if part.stride(-2) < part.stride(-1):
        return shaped(buffer, part.mT.shape).copy_(part.mT).mT
    return shaped(buffer, part.shape).copy_(part)


def _add_in_blocks(total: Tensor, left: Tensor, right: Tensor) -> None:
    extent = _extent(left.shape, right.shape)
    block = _block(extent, total.device.type)
    buffers = [total.new_empty(count) for count in _buffer_counts(block)]
    for matrices, rows, depth in blocks_of(extent[:3], block[:3]):
        first = _widened(left[matrices, rows, depth], buffers[0])
        for (columns,) in blocks_of(extent[3:], block[3:]):
            second = _widened(right[matrices, depth, columns], buffers[1])
            total[matrices, rows, columns].baddbmm_(first, second)


def _checked(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if total.dtype != torch.float32 or left.dtype != right.dtype or left.dtype not in HALF_DTYPES:
        raise TypeError(
            "add_product_ needs a float32 total and operands of one half-precision dtype, "
            f"got {total.dtype}, {left.dtype} and {right.dtype}."
        )
    if (
        not total.ndim == left.ndim == right.ndim in (2, 3)
        or total.shape != (*left.shape[:-1], right.shape[-1])
        or right.shape[:-1] != (*left.shape[:-2], left.shape[-1])
    ):
        raise ValueError(
            "add_product_ needs shapes ([B,] M, N), ([B,] M, K) and ([B,] K, N), "
            f"got {tuple(total.shape)}, {tuple(left.shape)} and {tuple(right.shape)}."
        )
    return total


def _run(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    _checked(total, left, right)
    if not cublas_widens(left.dtype, total.device.type):
        _add_in_blocks(*(each[None] if each.ndim == 2 else each for each in (total, left, right)))
    elif total.ndim == 3:
        torch.baddbmm(total, left, right, out_dtype=torch.float32, out=total)
    elif len(parts := aligned_parts(total, left, right)) == 1:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        for rows, columns, depth in parts:
            part = total[rows, columns]
            torch.addmm(part, left[rows, depth], right[depth, columns], out_dtype=torch.float32, out=part)
    return total


define("add_product_(Tensor(a!) total, Tensor left, Tensor right) -> Tensor(a!)", _run, _checked)
