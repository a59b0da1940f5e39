# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton functions and constants that several kernels use."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def split_float(x: tl.tensor) -> tl.tuple:
    """float32 as the nearest tf32 and the remainder."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def row_offsets(row: tl.tensor, sizes: tl.tuple, steps: tl.tuple) -> tl.tensor:
    inner = tl.zeros_like(row)
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        inner += row % sizes[axis] * steps[axis]
        row = row // sizes[axis]
    return row * steps[0] + inner


@triton.jit
def matrix_at(pointer: tl.tensor, strides: tl.tuple, index: tl.tensor, inner_batch: tl.tuple) -> tl.tensor:
    """The start of the matrix at the flat batch `index`. `inner_batch` lacks the slowest axis."""
    for axis in tl.static_range(len(inner_batch), 0, -1):
        pointer += (index % inner_batch[axis - 1]).to(tl.int64) * strides[axis]
        index = index // inner_batch[axis - 1]
    return pointer + index.to(tl.int64) * strides[0]
