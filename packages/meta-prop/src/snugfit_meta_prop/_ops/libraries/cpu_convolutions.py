"""The workspaces of convolutions on the CPU: torch's own unfolding kernels, or oneDNN's."""

import math
from typing import Any

import torch

from snugfit.internal.backends import uses_onednn
from snugfit.internal.layouts import is_channels_last
from snugfit_meta_prop._ops.libraries.onednn import (
    Tensors,
    onednn_weight_workspace,
    onednn_workspace,
    padded_bytes,
    unfolded_elements,
)
from snugfit_meta_prop._tables.costs import perhaps


def cpu_output_workspace(tensors: Tensors, named: dict[str, Any], transposed: bool) -> list[int]:
    image, weight, output = tensors
    groups, kernel = named["groups"], weight.shape[2:]
    columns = unfolded_elements(image if transposed else output, weight)
    unit_steps = all(step == 1 for name in ("stride", "dilation") for step in named[name])
    if not uses_onednn(image, kernel, named):
        pointwise = unit_steps and math.prod(kernel) == 1 and image.shape[2:] == output.shape[2:]
        unfolded = [image.shape[0] * columns * image.dtype.itemsize] * (transposed or not pointwise)
        if len(kernel) == 3:
            # A transposed result starts as a tensor like the image. Groups' columns may outlive their turn.
            unfolded += [image.nbytes] * transposed + unfolded * groups * (groups > 1)
        # Groups run one by one on copies, and their results are joined. A bias is spread by ones.
        ones = output.nbytes // output.shape[1]
        others = [*[image.nbytes, output.nbytes] * (groups > 1), ones, output.nbytes * transposed]
        # Only this kernel is sure to unfold the whole batch. Some builds have others for float32.
        is_plain = len(kernel) < 3 and not transposed and max(named["dilation"]) == 1 and output.numel > 0
        is_sure = is_plain and image.dtype != torch.float32
        return [*(unfolded if is_sure else perhaps(unfolded)), *perhaps(others)]
    return perhaps(onednn_workspace(tensors, named, transposed, columns))


def cpu_input_workspace(tensors: Tensors, named: dict[str, Any], onednn: bool) -> list[int]:
    """The input's gradient is a convolution the other way. With no stride it takes what a plain one does."""
    (image, weight, gradient), transposed, groups = tensors, named["transposed"], named["groups"]
    small, large = (image, gradient) if transposed else (gradient, image)
    if not onednn:
        return _unfolded((large, weight, small), named, always=transposed or image.ndim == 5)
    spreads = max(named["stride"]) > 1 and not transposed
    columns = unfolded_elements(small, weight)
    if groups == 1 and not (transposed or spreads):
        weight = weight._replace(shape=(weight.shape[1], weight.shape[0], *weight.shape[2:]))
        columns = max(columns, unfolded_elements(small, weight))  # Either side may be the one repacked.
    sizes = onednn_workspace((gradient, weight, image), named, spreads, columns, backward=not transposed)
    return [weight.nbytes, *sizes, *[padded_bytes(gradient, 16)] * (transposed and image.shape[1] < 16)]


def _unfolded(tensors: Tensors, named: dict[str, Any], always: bool) -> list[int]:
    """What torch's own CPU kernels take. Groups run one by one, on copies."""
    image, weight, gradient = tensors
    as_it_is = (
        math.prod(weight.shape[2:]) == 1 == max(named["dilation"]) and image.shape[2:] == gradient.shape[2:]
    )
    columns = (
        image.shape[0] * unfolded_elements(gradient, weight) * image.dtype.itemsize * (always or not as_it_is)
    )
    grouped, volume = named["groups"] > 1, image.ndim == 5
    copied = [image.nbytes, gradient.nbytes, weight.nbytes] * (grouped + (volume and is_channels_last(image)))
    return [columns * (named["groups"] if volume else 1), *copied, image.nbytes // image.shape[1]]


def cpu_weight_workspace(tensors: Tensors, named: dict[str, Any], onednn: bool) -> list[int]:
    """For dense images on the CPU. Each term is the most that a kernel was seen to take."""
    if onednn:
        return onednn_weight_workspace(tensors, named)
    return _unfolded(tensors, named, always=bool(named.get("transposed")))
