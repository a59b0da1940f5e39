"""Divides a product in half precision so that cuBLAS's fast kernels serve nearly all of it.

They need each line of a matrix to start on 16 bytes, and to be a multiple of that long. With 50,257 logits in
a row, an H200 otherwise takes six times as long. Padding mends the start, and a cut the length.
"""

from itertools import product

from torch import Tensor

ALIGNED_ELEMENTS = 8


def is_padded(matrix: Tensor, dim: int) -> bool:
    """Whether its lines run along `dim`, each with a short gap after it."""
    return matrix.stride(dim) == 1 and 0 < matrix.stride(1 - dim) - matrix.shape[dim] < ALIGNED_ELEMENTS


def aligned_parts(out: Tensor, left: Tensor, right: Tensor) -> list[tuple[slice, ...]]:
    """The rows, columns and depth of each part of `out = left @ right`. It cuts only padded lines."""
    return list(
        product(
            _cut(left.shape[0], is_padded(left, 0)),
            _cut(right.shape[1], is_padded(right, 1) or is_padded(out, 1)),
            _cut(left.shape[1], is_padded(left, 1)),
        )
    )


def _cut(size: int, is_wanted: bool) -> list[slice]:
    end = size - size % ALIGNED_ELEMENTS
    return [slice(0, end), slice(end, size)] if is_wanted and 0 < end < size else [slice(0, size)]
