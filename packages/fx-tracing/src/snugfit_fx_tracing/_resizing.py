"""A call at sizes that it was not made with, for analysis alone."""

from collections.abc import Container, Sequence

import torch

from snugfit.internal.calls import with_leaves
from snugfit.internal.layouts import dense_strides, memory_order
from snugfit.plugin import Call, TensorMetadata


def resized(call: Call, sizes: Sequence[int], read: Container[int]) -> tuple[Call, dict[int, torch.Tensor]]:
    """Its new tensors are on the meta device. Those in `read` get values, for branches, beside the call."""
    supply, hidden = iter(sizes), {}

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        shape = [next(supply) for _ in tensor.shape]
        if shape == list(tensor.shape):
            return tensor
        strides = dense_strides(shape, memory_order(TensorMetadata.of(tensor)))
        meta = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
        if id(tensor) in read and tensor.numel() and not (tensor.is_floating_point() or tensor.is_complex()):
            hidden[id(meta)] = _lengthened(tensor, shape).to(tensor.device)
        return meta.requires_grad_(tensor.requires_grad)

    return with_leaves(call, resize, lambda _: next(supply)), hidden


def _lengthened(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A mask repeats its last value, and positions their last step."""
    result, length = tensor.cpu(), tensor.shape[-1]
    for dim, size in enumerate(shape):
        result = result.index_select(dim, torch.arange(size).clamp(max=tensor.shape[dim] - 1))
    if 1 < length < shape[-1] and not ((tensor == 0) | (tensor == 1)).all():
        step = result[..., length - 1, None] - result[..., length - 2, None]
        result = result + (step * (torch.arange(shape[-1]) - length + 1).clamp(min=0)).to(result.dtype)
    return result
