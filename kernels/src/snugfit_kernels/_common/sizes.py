"""Shapes, dtypes, and the bytes that an allocator counts for them."""

import torch

Sizes = tuple[int, ...]
SCALAR_BYTES = 16  # a Python number passed to a CPU operator becomes a float64 tensor, which is then cast
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def allocated_bytes(count: int, dtype: torch.dtype, device_type: str) -> int:
    """What the device's allocator charges for `count` elements."""
    unit = 1 if device_type == "cpu" else 512
    return -(-count * dtype.itemsize // unit) * unit
