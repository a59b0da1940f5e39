"""The copies that kernels of every family make of their operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from snugfit._graph.values import is_contiguous
from snugfit.plugin import TensorMetadata
from snugfit_meta_prop._cost.tables import Perhaps


def copies(tensors: Sequence[TensorMetadata]) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not is_contiguous(tensor)]


def perhaps(sizes: Iterable[int]) -> list[int]:
    return list(map(Perhaps, sizes))


def transposing_tile(tensors: Sequence[TensorMetadata]) -> list[int]:
    """The CPU transposes a matrix through a buffer of 60 × 60 elements, or 120 × 120 bytes."""
    turned = (t for t in tensors if t.ndim == 2 and t.stride == (1, t.shape[0]) and not is_contiguous(t))
    if not any(each.device.type == "cpu" and each.numel >= 3600 for each in turned):
        return []
    return [Perhaps(3600 * max(each.dtype.itemsize if each.dtype.itemsize > 1 else 4 for each in tensors))]


def wide_itemsize(tensor: TensorMetadata) -> int:
    """The size of an element in the dtype that kernels accumulate in."""
    return max(tensor.dtype.itemsize, 4)
