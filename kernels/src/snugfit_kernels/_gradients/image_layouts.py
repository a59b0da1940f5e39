"""The two layouts that torch's image kernels read."""

import torch
from torch import Tensor


def lies_channels_last(image: Tensor) -> bool:
    return image.ndim in (4, 5) and image.stride(1) == 1 < image.shape[1] <= image.stride(-1)


def dense(image: Tensor, channels_last: bool) -> Tensor:
    """`image` with no gaps, and with the usual strides even on dimensions of length 1.

    Kernels guess the layout from those too, and batch norm's backward is wrong where it guesses wrongly.
    """
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    image = image.contiguous(memory_format=formats[image.ndim] if channels_last else torch.contiguous_format)
    strides = _strides(image.shape, channels_last)
    return image if image.stride() == strides else image.as_strided(image.shape, strides)


def empty(like: Tensor, shape: torch.Size | list[int], channels_last: bool) -> Tensor:
    return like.new_empty_strided(shape, _strides(shape, channels_last))


def _strides(shape: torch.Size | list[int], channels_last: bool) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed([0, *range(2, len(shape)), 1] if channels_last else range(len(shape))):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)
