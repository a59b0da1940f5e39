"""The workspace of a convolution or of one of its gradients on CUDA."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.internal.backends import uses_cudnn
from snugfit.internal.calls import uses_tf32
from snugfit.internal.devices import card_of, is_real
from snugfit.internal.layouts import HALF, channels_last_strides, dense_strides, memory_order
from snugfit.plugin import TensorMetadata
from snugfit_meta_prop._ops.libraries.cudnn import Convolution, Product, asked_workspace
from snugfit_meta_prop._ops.libraries.onednn import padded_bytes
from snugfit_meta_prop._tables.costs import Perhaps

# Kernels that split the inner axis over the whole card took up to this for it on an H100, at any size.
_SCRATCH_BYTES_PER_MULTIPROCESSOR = 54 << 10
# Torch's own kernels resize their result, and in deterministic mode a scalar fills the new memory.
_SCALAR_BYTES = Perhaps(512)
# Torch tells cuDNN of an alignment up to this.
_ALIGNED = 32
# The operand that each product writes, which is new and so aligned.
_WRITTEN = {Product.IMAGE_GRADIENT: 0, Product.WEIGHT_GRADIENT: 1, Product.OUTPUT: 2}


def cuda_workspace(
    product: Product, tensors: Sequence[TensorMetadata], named: Mapping[str, Any], channels_last: bool
) -> list[int]:
    """`tensors` are the image, weight and output of the plain convolution, even if `named` transposes it."""
    convolution, groups = _as_cudnn_sees_it(tensors, named, channels_last), named["groups"]
    image, weight, output = convolution[:3]
    if not (image.numel and output.numel):
        return []
    by_cudnn = uses_cudnn(image)
    is_native = has_depthwise_kernel(image, named, channels_last)
    if is_native and not (by_cudnn and image.dtype is torch.float16 and image.ndim == 4):
        return [_SCALAR_BYTES]
    if not by_cudnn:
        # Torch unfolds one sample at a time. Groups run one by one on copies, and their results are joined.
        pixels = math.prod(output.shape[2:])
        unfolded = [pixels * math.prod(weight.shape[1:]) * image.dtype.itemsize]
        ones = Perhaps(max(pixels, math.prod(image.shape[2:])) * image.dtype.itemsize)
        grouped = [Perhaps(each.nbytes) for each in (image, weight, output)] * (groups > 1)
        # A transposed volume's result starts as a tensor like its input.
        first = Perhaps(output.nbytes * (image.ndim == 5 and bool(named.get("transposed"))))
        return [*unfolded, ones, first, *grouped, _SCALAR_BYTES, _SCALAR_BYTES]
    if is_real(image.device) and (found := _asked(convolution, product)):
        is_certain = len(set(found)) == 1 and not is_native
        return [max(found) if is_certain else Perhaps(max(*found, _SCALAR_BYTES))]
    return [_SCALAR_BYTES if is_native else Perhaps(_guessed(convolution, product, groups, channels_last))]


def has_depthwise_kernel(image: TensorMetadata, named: Mapping[str, Any], channels_last: bool) -> bool:
    """Whether torch has a kernel of its own. It still gives some images in float16 to cuDNN."""
    return bool(named["groups"] == image.shape[1] > 1 and not (channels_last or named.get("transposed")))


def _as_cudnn_sees_it(tensors: Sequence[TensorMetadata], named: Mapping[str, Any], last: bool) -> Convolution:
    """Torch makes the tensors dense, and a line an image of one row."""
    rank = tensors[0].ndim - 2
    row = (1,) * (rank == 1)

    def dense(tensor: TensorMetadata) -> TensorMetadata:
        shape = (*tensor.shape[:2], *row, *tensor.shape[2:])
        return tensor._replace(shape=shape, stride=(channels_last_strides if last else dense_strides)(shape))

    def sizes(name: str, neutral: int) -> tuple[int, ...]:
        given = tuple(named[name])
        return (neutral,) * len(row) + given * (rank // len(given))

    image, weight, output = map(dense, tensors)
    return Convolution(image, weight, output, sizes("stride", 1), sizes("padding", 0), sizes("dilation", 1))


def _asked(convolution: Convolution, product: Product) -> list[int]:
    """For aligned operands, and for slices, which tensor cores may refuse. Empty if cuDNN does not say."""
    tensors = enumerate((convolution.image, convolution.weight, convolution.output))
    least = tuple(_ALIGNED if at == _WRITTEN[product] else _alignment(each) for at, each in tensors)
    found = [asked_workspace(convolution, product, each) for each in {(_ALIGNED,) * 3, least}]
    return [] if None in found else [size or 0 for size in found]


def _alignment(tensor: TensorMetadata) -> int:
    """The worst that a dense slice of a larger tensor can have."""
    step = next((tensor.stride[dim] for dim in memory_order(tensor) if tensor.shape[dim] > 1), 1)
    alignment = math.gcd(step * tensor.dtype.itemsize, _ALIGNED)
    return alignment if alignment < 16 else _ALIGNED  # No load is wider than 16 bytes.


def _guessed(convolution: Convolution, product: Product, groups: int, last: bool) -> int:
    """For a card that cannot be asked; the cases were fitted to measurements on an H100 and an H200.

    Tensor cores read channels last and the other kernels channels first, so the workspace may hold both
    images in the other layout. FFTs are left out: torch takes another engine where there is no room for one.
    """
    image, weight, output = convolution[:3]
    card, pointwise = card_of(image.device), math.prod(weight.shape[2:]) == 1
    if image.dtype is torch.float64 and not pointwise and groups == 1:
        return 1 << 20
    depthwise, of_weight = groups == image.shape[1] > 1, product is Product.WEIGHT_GRADIENT
    multiple = 8 if depthwise or groups == 1 else 16 * groups
    tf32 = image.dtype is torch.float32 and card.is_ampere_or_later and uses_tf32("convolution")
    if image.dtype not in HALF and not tf32:
        stages, multiple = last or groups > 1 or of_weight or image.dtype is torch.float64, 1
    else:
        aligned = image.shape[1] % multiple == 0 and output.shape[1] % multiple == 0
        if depthwise:
            direct = not pointwise and product is Product.OUTPUT and image.shape[2:] == output.shape[2:]
        else:
            direct = groups == 1 and (image.dtype in HALF or pointwise)
        stages = not (last and aligned and direct)
    # Narrow groups are padded to whole tiles.
    times = 1 if groups == 1 else 4 if depthwise else 2
    staged = times * (padded_bytes(image, multiple) + padded_bytes(output, multiple)) * stages
    weights = (2 if product is Product.OUTPUT else 3) * padded_bytes(weight, 8, (0,) if depthwise else (0, 1))
    # Blocks that share the pixels of a weight's gradient each keep a float32 weight.
    wide = weight.numel * max(image.dtype.itemsize, 4)
    partial = min(32 * wide, max(4 * wide, 32 << 20)) * of_weight
    return staged + weights + partial + _SCRATCH_BYTES_PER_MULTIPROCESSOR * max(card.multiprocessors, 132)
