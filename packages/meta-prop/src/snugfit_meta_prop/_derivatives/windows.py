"""Convolution, pooling and padding. Their gradients are windowed operators too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.layouts import CONVOLUTIONS, is_channels_last
from snugfit_meta_prop._derivatives.norms import by_name, is_plain, wanted_names
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative

aten, ours = torch.ops.aten, torch.ops.snugfit


def _each(values: int | Sequence[int], rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _batched(emit: Emitter, image: fx.Node | None, rank: int) -> fx.Node:
    assert image is not None
    shape = emit.value(image).shape
    return emit.reshape(image, [*[1] * (rank + 2 - len(shape)), *shape])


class _Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    """What lies before the image. "same" may put one more after it."""
    dilation: list[int]
    groups: int

    def convolve(self, emit: Emitter, image: fx.Node, weight: fx.Node, extra: list[int] | None = None) -> Any:
        """Transposed, if `extra` gives the output's padding."""
        transposed = extra is not None, extra or [0] * len(self.stride)
        return emit(aten.convolution.default, image, weight, None, *self[:3], *transposed, self.groups)


@derivative(CONVOLUTIONS)
def _convolution(site: Site) -> Linearised | None:
    if site.form is Form.EAGER or not is_plain(site):
        return None
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    weight, kernel = named["weight"], site.call.inputs[1].shape[2:]
    rank, transposed = len(kernel), "transpose" in site.call.op.name() or named.get("transposed")
    dilation = _each(named["dilation"], rank)
    reach = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
    by_word = {"same": [each // 2 for each in reach], "valid": [0] * rank}
    padding = by_word.get(str(named["padding"])) or _each(named["padding"], rank)
    geometry = _Geometry(_each(named["stride"], rank), padding, dilation, named["groups"])

    def pull_back(gradients: Gradients) -> Gradients:
        gradient, source = _batched(emit, gradients[0], rank), _batched(emit, named["input"], rank)
        found = {}
        if "bias" in wanted:
            found["bias"] = emit(aten.sum.dim_IntList, gradient, [0, *range(2, rank + 2)])
        if "weight" in wanted:
            # A transposed convolution has the same weight's gradient, with its two images exchanged.
            images = (source, gradient) if transposed else (gradient, source)
            found["weight"] = emit(ours.convolution_weight_gradient.default, *images, weight, *geometry)
        if "input" in wanted:
            spread = (
                geometry.convolve(emit, gradient, weight)
                if transposed
                else _spread(emit, gradient, source, weight, geometry, reach)
            )
            for dim, size in enumerate(emit.value(source).shape):
                if emit.value(spread).shape[dim] > size:
                    spread = emit(aten.slice.Tensor, spread, dim, 0, size)
            found["input"] = emit.reshape(spread, site.call.inputs[0].shape)
        return by_name(site, found)

    return Linearised(site.forward(), pull_back)


def _spread(
    emit: Emitter, gradient: fx.Node, source: fx.Node, weight: fx.Node, geometry: _Geometry, reach: list[int]
) -> Any:
    """The input's gradient, as a transposed convolution or as a plain one with the weight mirrored.

    The second took a quarter to two thirds of the time in float32 on the CPU. On CUDA it is used only for
    depthwise weights, for which torch has a kernel that does not transpose.
    """
    image, value = emit.value(source), emit.value(weight)
    mirrored = [far - near for far, near in zip(reach, geometry.padding, strict=True)]
    depthwise = geometry.groups == value.shape[0] and value.shape[1] == 1
    faster = depthwise or (geometry.groups == 1 and image.device.type == "cpu")
    if faster and max(geometry.stride) == 1 and min(mirrored) >= 0:
        space = list(range(2, value.ndim))
        weight = emit(aten.flip.default, weight, space) if any(reach) else weight
        weight = weight if depthwise else emit.permute(weight, [1, 0, *space])
        last = is_channels_last(image) or is_channels_last(value)
        weight = emit.copy(weight, [0, *space, 1] if last else None)
        return geometry._replace(padding=mirrored).convolve(emit, gradient, weight)
    sizes = zip(image.shape[2:], emit.value(gradient).shape[2:], *geometry[:2], reach, strict=True)
    extra = [
        max(size - ((count - 1) * step - 2 * near + far + 1), 0) for size, count, step, near, far in sizes
    ]
    return geometry.convolve(emit, gradient, weight, extra)


@derivative("max_pool1d.default max_pool2d.default max_pool3d.default")
@derivative("avg_pool1d.default avg_pool2d.default avg_pool3d.default")
def _pool(site: Site) -> Linearised | None:
    if site.form is Form.EAGER or not is_plain(site):
        return None
    emit, named, shape = site.emit, site.named, site.call.inputs[0].shape
    rank = int(site.call.op.overloadpacket.__name__[-2])
    flat = rank == 1  # Torch pools a line as an image of one row.

    def sizes(values: int | Sequence[int], neutral: int = 1) -> list[int]:
        return [neutral] * flat + _each(values, rank)

    def as_images(node: fx.Node | None) -> fx.Node:
        batch = _batched(emit, node, rank)
        own = emit.value(batch).shape
        return emit.reshape(batch, [*own[:2], *[1] * flat, *own[2:]])

    kernel, stride = sizes(named["kernel_size"]), sizes(named["stride"] or named["kernel_size"])
    window = kernel, stride, sizes(named["padding"], 0)

    def pull_back(gradients: Gradients) -> Gradients:
        gradient = as_images(gradients[0])
        if "dilation" in named:
            options = sizes(named["dilation"]), named["ceil_mode"]
            found = emit(
                ours.max_pool_gradient.default, gradient, as_images(named["self"]), *window, *options
            )
        else:
            lengths = zip(sizes(shape[-rank:]), emit.value(gradient).shape[2:], stride, strict=True)
            spare = [size - count * step for size, count, step in lengths]
            divisor = named["ceil_mode"], named["count_include_pad"], named.get("divisor_override")
            found = emit(ours.avg_pool_gradient.default, gradient, spare, *window, *divisor)
        return [emit.reshape(found, shape)]

    return Linearised(site.forward(), pull_back)


@derivative("adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default")
def _global_pool(site: Site) -> Linearised | None:
    """A mean of each whole image, whose gradient is a view."""
    emit, shape = site.emit, site.call.inputs[0].shape
    rank = int(site.call.op.overloadpacket.__name__[-2])
    if site.form is Form.EAGER or not is_plain(site) or set(_each(site.named["output_size"], rank)) != {1}:
        return None

    def pull_back(gradients: Gradients) -> Gradients:
        share = emit(aten.div.Tensor, gradients[0], math.prod(shape[-rank:]))
        return [emit(aten.expand.default, share, list(shape))]

    return Linearised(site.forward(), pull_back)


@derivative("pad.default")
def _pad(site: Site) -> Linearised | None:
    widths, mode = list(site.named["pad"]), site.named["mode"]
    if site.form is Form.EAGER or not is_plain(site) or mode not in ("reflect", "replicate"):
        return None

    def pull_back(gradients: Gradients) -> Gradients:
        return [site.emit(ours.pad_gradient.default, gradients[0], widths, mode == "reflect")]

    return Linearised(site.forward(), pull_back)
