"""The temporaries of kernels that pick, place and rearrange elements."""

from __future__ import annotations

import math

import torch

from snugfit._graph.layouts import (
    HALF,
)
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, "index.Tensor")
def _index(call: OpCall, outputs: Outputs) -> list[int]:
    """Indices become int64, and on CUDA contiguous at their common shape if their strides differ."""
    source, *indices = call.inputs
    moved = [8 * t.numel for t in indices if t.dtype != torch.int64 or t.device != source.device]
    if source.device.type == "cuda" and len(indices) > 1:
        moved += [8 * math.prod(torch.broadcast_shapes(*(t.shape for t in indices)))] * len(indices)
    return moved


@entry(TEMPORARIES, "cat")
def _concatenation(call: OpCall, outputs: Outputs) -> list[int]:
    return [t.numel * outputs[0].dtype.itemsize for t in call.inputs if t.dtype != outputs[0].dtype]


@entry(TEMPORARIES, "gather")
def _gather(call: OpCall, outputs: Outputs) -> list[int]:
    return [4 * outputs[0].numel] * (outputs[0].device.type == "cpu" and outputs[0].dtype in HALF)


@entry(TEMPORARIES, "gelu_.default silu_.default mish_.default elu_.default hardswish_.default")
@entry(TEMPORARIES, "hardtanh_.default leaky_relu_.default")
@entry(TEMPORARIES, "empty_strided constant_pad_nd flip repeat select_scatter slice_scatter")
def _reads_any_strides(call: OpCall, outputs: Outputs) -> list[int]:
    return []


@entry(TEMPORARIES, "embedding")
def _embedding(call: OpCall, outputs: Outputs) -> list[int]:
    return copies(call.inputs[1:] if call.inputs[0].device.type == "cuda" else call.inputs)


@entry(TEMPORARIES, "roll")
def _roll(call: OpCall, outputs: Outputs) -> list[int]:
    """One dimension at a time."""
    on_cuda = outputs[0].device.type == "cuda"
    return [outputs[0].nbytes] * (min(len(call["shifts"]), 3) - 1) + copies(call.inputs) * on_cuda
