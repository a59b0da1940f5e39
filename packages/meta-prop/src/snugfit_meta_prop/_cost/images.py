"""The temporaries of pooling, padding and resampling."""

from __future__ import annotations

import torch

from snugfit._graph.layouts import (
    is_channels_last,
    is_dense_channels_last,
)
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, "max_pool1d max_pool2d max_pool3d")
def _max_pool(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU's kernel for one dimension makes no indices, unless a gradient is wanted."""
    on_cpu, sizes = outputs[0].device.type == "cpu", [8 * outputs[0].numel, *_image_copies(call, outputs)]
    per_channel = [16 * call.inputs[0].shape[1] * torch.get_num_threads()] * on_cpu
    return [*perhaps(per_channel), *(perhaps(sizes) if "1d" in call.op.name() else sizes)]


@entry(TEMPORARIES, "avg_pool2d avg_pool3d reflection_pad2d")
def _image_copies(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [] if is_dense_channels_last(source) and is_channels_last(outputs[0]) else copies([source])


@entry(TEMPORARIES, "_adaptive_avg_pool2d replication_pad2d")
def _reads_some_strides(call: OpCall, outputs: Outputs) -> list[int]:
    sizes = _image_copies(call, outputs)
    return sizes if outputs[0].device.type == "cpu" else perhaps(sizes)


@entry(TEMPORARIES, "_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _antialiased(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU resamples one axis at a time, by a table of weights for each."""
    source, output = call.inputs[0], outputs[0]
    if source.device.type == "cuda":
        return perhaps(copies([source, output]))
    between = source.nbytes // max(source.shape[-1], 1) * output.shape[-1]
    tables = 64 * (sum(source.shape[2:]) + 2 * sum(output.shape[2:]))
    return perhaps([between, tables, *copies([source, output]), *[source.nbytes] * is_channels_last(source)])


@entry(TEMPORARIES, "affine_grid_generator.default")
def _affine_grid(call: OpCall, outputs: Outputs) -> list[int]:
    """The grid of homogeneous coordinates has one more for each point."""
    output = outputs[0]
    return [output.nbytes + output.nbytes // output.shape[-1], *perhaps([8 * sum(output.shape), 1 << 17])]


@entry(TEMPORARIES, "im2col.default col2im.default")
def _patches(call: OpCall, outputs: Outputs) -> list[int]:
    """The result starts as a tensor like the input, which is replaced if it is too small."""
    source = call.inputs[0]
    return [*copies([source]), *[source.nbytes] * (source.nbytes < outputs[0].nbytes)]


@entry(TEMPORARIES, "unfold_backward.default")
def _unfold_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """It numbers the places along its dimension."""
    return [8 * outputs[0].shape[call["dim"]] if outputs[0].ndim else 8]


@entry(
    TEMPORARIES,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d",
)
@entry(TEMPORARIES, "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact2d")
@entry(TEMPORARIES, "_upsample_nearest_exact1d _upsample_nearest_exact3d")
def _upsample(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU tabulates, along each axis, up to four source indices and their weights."""
    source, output = call.inputs[0], outputs[0]
    tables = [192 * sum(output.shape[2:])] * (source.device.type == "cpu")
    # Either device may go through the other layout: for few channels, and on the CPU for a small result.
    small = bool(tables) and source.ndim == 4 and (sum(output.shape[-2:]) <= 128 or source.shape[1] == 3)
    converts = small or (is_channels_last(source) and source.shape[1] < 16)
    return perhaps([*tables, *([source.nbytes, output.nbytes] if converts else _image_copies(call, outputs))])
