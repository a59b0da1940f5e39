"""Convolution, and the gradients of convolution, pooling and padding, for a slab of an image.

Torch's own gradients want the whole input, if only for its shape, or indices that count from its corner.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit_kernels._common.operator import define
from snugfit_kernels._gradients.image_layouts import dense, empty, lies_channels_last

aten = torch.ops.aten


def _empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(like, list(shape), lies_channels_last(like))


def _dense(tensor: Tensor, like: Tensor) -> Tensor:
    return dense(tensor, lies_channels_last(like))


def framed(
    gradient: Tensor,
    source: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[Tensor, list[int]]:
    """`source`, cropped or padded so that with the even padding returned it has a window for each gradient.

    `padding` is what lies before `source`. A negative one skips elements.
    """
    even, widths = [], list[int]()
    for dim, (step, left, spacing) in enumerate(zip(stride, padding, dilation, strict=True), 2):
        count, window = gradient.shape[dim], spacing * (weight.shape[dim] - 1) + 1
        if left >= 0 and (source.shape[dim] + 2 * left - window) // step + 1 == count:
            even.append(left)
            widths = [0, 0, *widths]
            continue
        stop = (count - 1) * step + window - left
        source = aten.slice.Tensor(source, dim, max(-left, 0), max(stop, 0))
        even.append(0)
        widths = [max(left, 0), stop + min(left, 0) - source.shape[dim], *widths]
    return (aten.constant_pad_nd.default(source, widths) if any(widths) else source), even


def works_channels_last(source: Tensor, weight: Tensor, groups: int, device_type: str) -> bool:
    """With the channels last, oneDNN took up to 40 times the image for the gradient of a depthwise weight."""
    allowed = source.dtype != torch.float64 and (groups == 1 or device_type != "cpu")
    return allowed and (lies_channels_last(source) or lies_channels_last(weight))


def is_thin_volume(source: Tensor, weight: Tensor, device_type: str) -> bool:
    """Torch takes these for too small for oneDNN, as it leaves the last dimension out of their size.

    It then unfolds them: for (1, 16, 6, 64, 64), in nine times the time and the memory.
    """
    thin = source.ndim == 5 and len(source) == 1 and source.shape[:4].numel() <= 20480
    usable = device_type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return thin and bool(usable) and source.dtype == torch.float32 and weight.shape[2:].numel() > 1


def _slab_convolution(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """A convolution by oneDNN, however thin the image."""
    last = lies_channels_last(image) or lies_channels_last(weight)
    operands = dense(image, last), dense(weight, last), bias if bias is None else bias.contiguous()
    return dense(aten.mkldnn_convolution.default(*operands, padding, stride, dilation, groups), last)


def _convolved(image: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    shape = aten.conv3d.default(image, weight, *arguments).shape
    return empty(image, shape, lies_channels_last(image) or lies_channels_last(weight))


def _weight_gradient(
    gradient: Tensor,
    source: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    source, even = framed(gradient, source, weight, stride, padding, dilation)
    geometry = stride, even, dilation, False, [0] * len(stride), groups
    last = works_channels_last(source, weight, groups, source.device.type)
    gradient, source, filters = (dense(each, last) for each in (gradient, source, weight))
    if not last and is_thin_volume(source, weight, source.device.type):
        source = source.to_mkldnn()
    found = aten.convolution_backward.default(
        gradient, source, filters, None, *geometry, [False, True, False]
    )
    return _dense(found[1], weight)


def _max_pool_gradient(
    gradient: Tensor,
    source: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    """Finds the maxima again. A slab may have more or fewer windows than `gradient`, at its far end."""
    rank, image = len(kernel_size), _dense(source, source)
    geometry = kernel_size, stride, padding, dilation, ceil_mode
    indices = getattr(aten, f"max_pool{rank}d_with_indices").default(image, *geometry)[1]
    if gradient.shape != indices.shape:
        missing = (indices.shape[-at] - gradient.shape[-at] for at in range(1, rank + 1))
        gradient = aten.constant_pad_nd.default(gradient, [width for each in missing for width in (0, each)])
    backward = getattr(aten, f"max_pool{rank}d_with_indices_backward").default
    return _dense(backward(_dense(gradient, source), image, *geometry, indices), source)


def _unpooled(gradient: Tensor, spare: Sequence[int], stride: Sequence[int]) -> Tensor:
    sizes = (n * step + more for n, step, more in zip(gradient.shape[2:], stride, spare, strict=True))
    return _empty(gradient, [*gradient.shape[:2], *sizes])


def averages_channels_last(padding: Sequence[int], device_type: str) -> bool:
    """Whether average pooling's gradient can be taken with the channels last.

    Torch has no such kernel in 3-D, and CUDA's in torch 2.11 ignores the padding as it looks for windows.
    """
    return len(padding) == 2 and not (device_type == "cuda" and any(padding))


def _avg_pool_gradient(
    gradient: Tensor,
    spare: list[int],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    *options: object,
) -> Tensor:
    """Along each dimension the input has `spare` elements more than a stride for each window."""
    backward = getattr(aten, f"avg_pool{len(stride)}d_backward").default
    pooled = dense(
        gradient, lies_channels_last(gradient) and averages_channels_last(padding, gradient.device.type)
    )
    unread = _unpooled(pooled, spare, stride)
    return _dense(backward(pooled, unread, kernel_size, stride, padding, *options), gradient)


def _unpadded(gradient: Tensor, pad: Sequence[int]) -> Tensor:
    shape = list(gradient.shape)
    for at, width in enumerate(pad):
        shape[-1 - at // 2] -= width
    return gradient.new_empty(shape)


def _pad_gradient(gradient: Tensor, pad: list[int], reflect: bool) -> Tensor:
    name = f"{'reflection' if reflect else 'replication'}_pad{len(pad) // 2}d_backward"
    found: Tensor = getattr(aten, name).default(gradient.contiguous(), _unpadded(gradient, pad), pad)
    return found.contiguous()


define(
    "slab_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, int groups) -> Tensor",
    _slab_convolution,
    _convolved,
)
define(
    "convolution_weight_gradient(Tensor gradient, Tensor source, Tensor weight, int[] stride, int[] padding, "
    "int[] dilation, int groups) -> Tensor",
    _weight_gradient,
    lambda gradient, source, weight, *_: _empty(weight, weight.shape),
)
define(
    "max_pool_gradient(Tensor gradient, Tensor source, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, bool ceil_mode) -> Tensor",
    _max_pool_gradient,
    lambda gradient, source, *_: _empty(source, source.shape),
)
define(
    "avg_pool_gradient(Tensor gradient, SymInt[] spare, int[] kernel_size, int[] stride, int[] padding, "
    "bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor",
    _avg_pool_gradient,
    lambda gradient, spare, kernel_size, stride, *_: _unpooled(gradient, spare, stride),
)
define(
    "pad_gradient(Tensor gradient, SymInt[] pad, bool reflect) -> Tensor",
    _pad_gradient,
    lambda gradient, pad, reflect: _unpadded(gradient, pad),
)
