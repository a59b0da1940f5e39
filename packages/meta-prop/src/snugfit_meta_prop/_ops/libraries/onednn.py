"""The workspaces of oneDNN's convolutions. It does not say in advance, so they are fitted to measurements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from snugfit.internal.layouts import HALF, is_channels_last
from snugfit.plugin import TensorMetadata
from snugfit_meta_prop import _torch_private as private

Tensors = Sequence[TensorMetadata]
"""A convolution's image, weight and output. A gradient stands in the place of its tensor."""


def padded_bytes(tensor: TensorMetadata, multiple: int, dims: Sequence[int] = (1,)) -> int:
    """Its bytes with the channels rounded up, as in a blocked layout."""
    shape = [
        -(-size // multiple) * multiple if dim in dims else size for dim, size in enumerate(tensor.shape)
    ]
    return math.prod(shape) * tensor.dtype.itemsize


def unfolded_elements(small: TensorMetadata, weight: TensorMetadata) -> int:
    """Of one group of one image. `small` has a pixel for each window."""
    return math.prod(weight.shape[1:]) * math.prod(small.shape[2:])


def _has_wide_vectors() -> bool:
    """Without AVX-512 there are direct kernels for fewer geometries, and the rest unfold the image."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_depthwise(weight: TensorMetadata, groups: int) -> bool:
    """A volume, or several results for a channel, may be grouped as any other: with each group padded."""
    return weight.shape[:2] == (groups, 1) and groups > 1 and weight.ndim < 5


def _padded_by_group(tensor: TensorMetadata, groups: int, multiple: int = 16, dim: int = 1) -> int:
    """The groups share out `dim`: a weight's first, and an image's second."""
    shape = (*tensor.shape[:dim], tensor.shape[dim] // groups, *tensor.shape[dim + 1 :])
    return groups * padded_bytes(tensor._replace(shape=shape), multiple, (dim, 1))


def _geometry(weight: TensorMetadata, named: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The span of a window, and the padding, along each dimension."""
    rank = weight.ndim - 2
    dilation, padding = named["dilation"], named["padding"]
    spans = [step * (size - 1) + 1 for step, size in zip((*dilation,) * rank, weight.shape[2:], strict=False)]
    if isinstance(padding, str):
        return spans, [span // 2 * (padding == "same") for span in spans]
    return spans, [abs(each) for each in (*padding,) * rank][:rank]


def _unfolds(weight: TensorMetadata, named: dict[str, Any], backward: bool) -> bool:
    """Whether a convolution, or with `backward` the gradient of its input, may find no direct kernel."""
    spans, padding = _geometry(weight, named)
    strided, dilated = (max(named[name]) > 1 for name in ("stride", "dilation"))
    if backward:
        return (strided and dilated) or spans[-1] > (13 if _has_wide_vectors() else 7)
    if _has_wide_vectors():
        return max(padding) > 6
    return padding[-1] > 3 or (spans[-1] > 7 and any(padding))


def _unfolds_for_weight(weight: TensorMetadata, named: dict[str, Any], channels: int) -> bool:
    spans, padding = _geometry(weight, named)
    if max(named["dilation"]) > 1 or spans[-1] > 13:
        return True
    return len(spans) == 3 and padding[0] > 0 and not (_has_wide_vectors() and channels % 16 == 0)


def _unfolding(small: TensorMetadata, columns: int, groups: int, for_weight: bool = False) -> int:
    """The bytes of the columns. A volume is unfolded a plane at a time, and threads share out the images."""
    threads, planes = torch.get_num_threads(), small.shape[2] if small.ndim == 5 else 1
    shared_out = small.shape[0] * groups > 1
    if for_weight:
        shared_out = shared_out and math.prod(small.shape[2:]) // planes < 256 * threads
    return 4 * columns // planes * (threads if shared_out else 1)


def _staged_for_tiles(image: TensorMetadata, weight: TensorMetadata, named: dict[str, Any]) -> int:
    """With AMX, each thread may copy a padded sample: for a stride, once for each step that it skips."""
    stride, groups, padding = max(named["stride"]), named["groups"], _geometry(weight, named)[1]
    in_blocks = stride == max(named["dilation"]) == 1 and image.ndim > 3 and groups in (1, image.shape[1])
    if in_blocks or image.dtype not in HALF or not private.cpu_has_amx():
        return 0
    sides = [size + 2 * (pad + stride) for size, pad in zip(image.shape[2:], padding, strict=True)]
    channels = max(image.shape[1] * stride, groups * -(-image.shape[1] // groups // 32) * 32)
    return int(math.prod(sides) * (3 if len(sides) == 1 else 1) * channels * image.dtype.itemsize)


def onednn_workspace(
    tensors: Tensors, named: dict[str, Any], transposed: bool, columns: int, backward: bool = False
) -> list[int]:
    """Which kernel runs depends on the processor, so each term is the most that one was seen to take."""
    image, weight, output = tensors
    groups, kernel, half = named["groups"], weight.shape[2:], image.dtype in HALF
    strided, dilated = (max(named[name]) > 1 for name in ("stride", "dilation"))
    first_layer = groups == 1 and image.shape[1] <= 3 and not (half or transposed or backward)
    depthwise = _is_depthwise(weight, groups) and not (backward and dilated)
    one_channel = depthwise or (groups == weight.shape[1] == 1 and not backward)
    thin = (one_channel and not transposed) or (first_layer and 1 < max(kernel) <= 7)
    by_group = _padded_by_group(weight, groups, 32 if half and groups > 1 else 16, dim=0)
    blocked_weight = padded_bytes(weight, 16, (0,)) if thin else by_group
    blocked_image = image.nbytes if first_layer and 1 < max(kernel) <= 7 else padded_bytes(image, 16)
    blocked_output = padded_bytes(output, 16)
    pixels = math.prod(output.shape[2:])
    one_image = 4 * blocked_output // (output.shape[0] * output.dtype.itemsize)
    each_thread = (1 << 16) if half or (strided and dilated) else (1 << 15)
    if (half and private.cpu_has_amx()) or (groups > 1 and not depthwise):
        # These repack a part of the image, at worst as unfolded columns.
        each_thread += min(4 * columns + one_image, 1 << 21)
    if half and strided and groups > 1 and not depthwise:
        each_thread += _padded_by_group(image, groups) // image.shape[0]
    each_thread += _staged_for_tiles(output if transposed else image, weight, named)
    if math.prod(kernel) == 1:
        # With a stride it gathers its pixels first; in half precision it may accumulate an image in float32.
        each_thread += 4 * pixels * (image.shape[1] + 15) * strided + one_image * half
    scratch = (
        blocked_weight
        + torch.get_num_threads() * (each_thread + transposed * (1 << 18))
        + one_image // pixels
    )
    if _unfolds(weight, named, backward or transposed):
        scratch += _unfolding(image if backward or transposed else output, columns, groups)
    if transposed:
        scratch += (
            torch.get_num_threads()
            * 8
            * min(columns, 1 << 19)
            * strided
            * (half or dilated or len(kernel) == 1)
        )
        return [scratch, 2 * blocked_image, blocked_output * (2 + half)]
    if is_channels_last(output):
        return [scratch]
    # The image is reordered into blocks of channels; so is the result, which is then copied out.
    depthwise_3d = groups > 1 and len(kernel) == 3
    # AMX's kernels write the channels last, and that result is copied twice.
    least = output.nbytes * (half and private.cpu_has_amx())
    return [max(blocked_image + scratch - output.nbytes * (not depthwise_3d), least), blocked_output]


def onednn_weight_workspace(tensors: Tensors, named: dict[str, Any]) -> list[int]:
    image, weight, gradient = tensors
    groups, kernel, last = named["groups"], weight.shape[2:], is_channels_last(image)
    threads, half, one_channel = torch.get_num_threads(), image.dtype in HALF, weight.shape[1] == 1 < groups
    strided, dilated = (max(named[name]) > 1 for name in ("stride", "dilation"))
    blocked = padded_bytes(weight, 16, (0,) if one_channel else (0, 1))
    images = [padded_bytes(image, 16), padded_bytes(gradient, 16)]
    first_layer = groups == 1 and image.shape[1] <= 3 and weight.shape[0] >= 16
    if first_layer and 1 < min(kernel) <= max(kernel) <= 7 and not (half or dilated):
        images[0] = image.nbytes  # A first layer's few channels are not put into blocks.
    one_sample = sum(images) // image.shape[0]
    sizes = [blocked * (1 + threads * (1 + half)), *images * (not last)]
    each_thread = (1 << 16) + _staged_for_tiles(image, weight, named)
    if groups > 1 and not _is_depthwise(weight, groups):
        sizes.append(_padded_by_group(weight, groups, dim=0))
    if half:
        # Rows of both images are transposed, in pairs, with a depthwise channel padded to a whole block.
        by_group = (_padded_by_group(image, groups) + _padded_by_group(gradient, groups)) // image.shape[0]
        rows = one_sample if not last else 40 * one_sample if one_channel else by_group
        each_thread += rows * 3 // 2 + (1 << 17)
    elif strided and math.prod(kernel) == 1:
        each_thread += images[0] // image.shape[0]
    odd_groups = (max(kernel) > 3 or dilated or len(kernel) != 2) if one_channel else groups > 1
    if odd_groups or (strided and dilated):
        # With no direct kernel it unfolds the image.
        each_thread += unfolded_elements(gradient, weight) * image.dtype.itemsize + one_sample * (
            last or not one_channel
        )
        each_thread += 3 * blocked * (half and strided and dilated)
        sizes += [256 * 4 * weight.numel] * (last and groups > 1)  # Partial weights, at any size.
    elif _unfolds_for_weight(weight, named, image.shape[1]):
        sizes.append(_unfolding(gradient, unfolded_elements(gradient, weight), groups, for_weight=True))
        each_thread += 3 * blocked + one_sample * last  # A thread's partial weight takes four times its size.
    return [*sizes, threads * each_thread]
