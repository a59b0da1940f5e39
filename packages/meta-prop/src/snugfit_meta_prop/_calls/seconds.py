"""A call's FLOPs, and its predicted time: the slowest of launching, moving bytes and computing.

A multiply-add counts as two FLOPs. Other operators count one for each element.
"""

from collections.abc import Sequence

import torch

from snugfit.internal.devices import hardware
from snugfit.internal.layouts import memory_order, span_bytes
from snugfit.internal.operators import operators
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._tables.costs import FLOPS, WORK
from snugfit_meta_prop._tables.operators import REDUCTIONS, is_pointwise


def seconds_of(
    call: OpCall, outputs: Sequence[TensorMetadata], device: torch.device, flops: int, temporary_bytes: int
) -> float:
    rates = hardware(device).rates
    if not outputs or call.op in _ONLY_ALLOCATES:
        return hardware(device).rates.view_seconds
    read = sum(min(tensor.nbytes, span_bytes(tensor)) for tensor in call.inputs)
    written = sum(tensor.nbytes for tensor in outputs)
    if call.op in _GATHERS:
        read = min(read, written)
    elif call.op in _OVERWRITES:
        read -= min(written, read)
    moving = (read + written + 2 * temporary_bytes) / rates.bytes_per_second
    if call.op in WORK:
        work = WORK[call.op](call, outputs[0], rates, flops, moving)
    else:
        work = moving * (
            _stride_penalty(call, outputs[0]) if is_pointwise(call.op) or call.op in _OVERWRITES else 1.5
        )
    return rates.kernel_seconds(work)


_ONLY_ALLOCATES = set(operators("empty.memory_format empty_strided empty_like"))
_GATHERS = set(operators("embedding index.Tensor index_select gather"))
_OVERWRITES = set(operators("copy_.default fill_.Scalar fill_.Tensor zero_.default"))


def _stride_penalty(call: OpCall, output: TensorMetadata) -> float:
    """A kernel that cannot load whole vectors is slower, and one that transposes much slower."""
    large = [t for t in (*call.inputs, output) if t.shape == output.shape and t.numel > 1]
    innermost = {
        next((d for d in reversed(memory_order(t)) if t.shape[d] > 1 and t.stride[d]), 0) for t in large
    }
    narrow = 4 / min(max(output.dtype.itemsize, 2), 4)
    if len(innermost) > 1:
        return 6.0 * narrow
    alike = all(t.stride == output.stride or t.numel == 1 for t in call.inputs)
    return 1.0 if alike and span_bytes(output) == output.nbytes else 1.15 * narrow


_MOVES_ONLY = set(operators("_to_copy clone contiguous copy.default fill zeros_like ones_like full_like"))


def flops_of(call: OpCall, outputs: Sequence[TensorMetadata]) -> int:
    if call.op in FLOPS:
        return FLOPS[call.op](call, outputs[0])
    if call.op in REDUCTIONS:
        return call.inputs[0].numel
    return outputs[0].numel if outputs and is_pointwise(call.op) and call.op not in _MOVES_ONLY else 0
