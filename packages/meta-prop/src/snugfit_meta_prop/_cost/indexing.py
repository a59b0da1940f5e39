"""The temporaries of kernels that pick, place and rearrange elements."""

from __future__ import annotations

import math

import torch

from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.tables import TEMPORARIES, Guess, Outputs
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, "index.Tensor")
def _index(call: OpCall, outputs: Outputs) -> list[int]:
    """Indices become int64, and on CUDA contiguous at their common shape if their strides differ."""
    source, *indices = call.inputs
    moved = [8 * t.numel for t in indices if t.dtype != torch.int64 or t.device != source.device]
    if source.device.type == "cuda" and len(indices) > 1:
        moved += perhaps([8 * math.prod(torch.broadcast_shapes(*(t.shape for t in indices)))] * len(indices))
    return moved


@entry(TEMPORARIES, "cat stack")
def _concatenation(call: OpCall, outputs: Outputs) -> list[int]:
    return perhaps(t.numel * outputs[0].dtype.itemsize for t in call.inputs if t.dtype != outputs[0].dtype)


@entry(TEMPORARIES, "gelu_.default silu_.default mish_.default elu_.default hardswish_.default")
@entry(TEMPORARIES, "hardtanh_.default leaky_relu_.default")
@entry(TEMPORARIES, "empty_strided constant_pad_nd flip repeat slice_scatter")
def _reads_any_strides(call: OpCall, outputs: Outputs) -> list[int]:
    return []


@entry(TEMPORARIES, "select_scatter")
def _select_scatter(call: OpCall, outputs: Outputs) -> list[int]:
    """It copies all of the storage that its input lies in, which the meta device does not."""
    return perhaps([outputs[0].nbytes]) * (outputs[0].ndim == 1)


@entry(TEMPORARIES, "embedding index_select")
def _rows(call: OpCall, outputs: Outputs) -> list[int]:
    table, indices = call.inputs
    is_inner = call.named().get("dim", 0) != 0
    on_cpu = table.device.type == "cpu"
    return [
        *(copies([indices]) if on_cpu else perhaps(copies([indices]))),
        *perhaps(copies([table])) * (on_cpu or is_inner),
    ]


@entry(TEMPORARIES, "_embedding_bag _embedding_bag_forward_only")
def _bags(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU may add in float32, and notes each index's bag."""
    table, indices = call.inputs[:2]
    on_cpu = [8 * indices.numel, 8 * indices.numel, *copies([table])]
    if table.device.type == "cpu" and table.dtype.itemsize < 4:
        return list(map(Guess, [*on_cpu, 4 * outputs[0].numel]))
    return perhaps([*copies(call.inputs[1:]), *on_cpu * (table.device.type == "cpu")])


@entry(TEMPORARIES, "roll")
def _roll(call: OpCall, outputs: Outputs) -> list[int]:
    """One dimension at a time."""
    on_cuda, is_flattened = outputs[0].device.type == "cuda", not call["dims"]
    copied = perhaps(copies(call.inputs)) * (on_cuda or is_flattened)
    return [outputs[0].nbytes] * (min(len(call["shifts"]), 3) - 1) + copied
