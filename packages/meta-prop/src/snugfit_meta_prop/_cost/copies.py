"""The copies that kernels of every family make of their operands."""

from __future__ import annotations

from collections.abc import Sequence

from snugfit._graph.values import is_contiguous
from snugfit.plugin import TensorMetadata


def copies(tensors: Sequence[TensorMetadata]) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not is_contiguous(tensor)] + transposing_tile(tensors)


def transposing_tile(tensors: Sequence[TensorMetadata]) -> list[int]:
    """The CPU transposes a matrix through a buffer of 60 × 60 elements, or 120 × 120 bytes."""
    turned = (t for t in tensors if t.ndim == 2 and t.stride == (1, t.shape[0]) and not is_contiguous(t))
    sizes = [
        3600 * (t.dtype.itemsize if t.dtype.itemsize > 1 else 4)
        for t in turned
        if t.device.type == "cpu" and t.numel >= 3600
    ]
    return sorted(sizes)[-1:]


def wide_itemsize(tensor: TensorMetadata) -> int:
    """The size of an element in the dtype that kernels accumulate in."""
    return max(tensor.dtype.itemsize, 4)
