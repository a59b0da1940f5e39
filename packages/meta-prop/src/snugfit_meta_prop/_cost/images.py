"""The temporaries of pooling, padding and resampling."""

from __future__ import annotations

import torch

from snugfit._graph.layouts import (
    is_channels_last,
    is_dense_channels_last,
)
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, "max_pool1d max_pool2d max_pool3d")
def _max_pool(call: OpCall, outputs: Outputs) -> list[int]:
    per_channel = 16 * call.inputs[0].shape[1] * torch.get_num_threads()
    return [8 * outputs[0].numel, per_channel, *_image_copies(call, outputs)]


@entry(TEMPORARIES, "avg_pool2d avg_pool3d _adaptive_avg_pool2d reflection_pad2d replication_pad2d")
def _image_copies(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [] if is_dense_channels_last(source) and is_channels_last(outputs[0]) else copies([source])


@entry(
    TEMPORARIES,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d",
)
@entry(TEMPORARIES, "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact2d")
def _upsample(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU tabulates, along each axis, up to four source indices and their weights."""
    source, output = call.inputs[0], outputs[0]
    tables = [192 * sum(output.shape[2:])] * (source.device.type == "cpu")
    # Either device may go through the other layout: for few channels, and on the CPU for a small result.
    small = bool(tables) and source.ndim > 3 and sum(output.shape[-2:]) <= 128
    converts = small or (is_channels_last(source) and source.shape[1] < 16)
    return [*tables, *([source.nbytes, output.nbytes] if converts else _image_copies(call, outputs))]
