"""The temporaries of kernels that work element by element."""

from __future__ import annotations

import torch

from snugfit._graph.layouts import (
    HALF,
    KEEPS_ELEMENTS,
)
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.copies import wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry, operators


def promoted(call: OpCall, output: TensorMetadata) -> list[int]:
    """The CPU converts each input to the common dtype first, where CUDA converts as it reads."""
    tensors = call.inputs
    if call.op in _HAS_CONDITION:
        tensors = tuple(t for at, t in enumerate(tensors) if at != _HAS_CONDITION[call.op])
    common = output.dtype
    for tensor in tensors:
        common = torch.promote_types(common, tensor.dtype) if tensor.shape else common
    if output.dtype == torch.bool and not common.is_floating_point:
        numbers = [type(each) for each in call.args if isinstance(each, int | float)]
        common = (
            torch.float32
            if float in numbers
            else torch.int64
            if int in numbers and common == torch.bool
            else common
        )
    sizes = [tensor.numel * common.itemsize for tensor in tensors if tensor.dtype != common]
    return sizes + [output.numel * common.itemsize] * (output.dtype not in (common, torch.bool))


_HAS_CONDITION = {
    **dict.fromkeys(operators("where"), 0),
    **dict.fromkeys(operators("masked_fill masked_fill_.Scalar masked_fill_.Tensor"), 1),
}


@entry(TEMPORARIES, "dropout.default")
def _dropout(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [source.numel if source.device.type == "cuda" and call["p"] < 1 else source.nbytes]


@entry(
    TEMPORARIES, "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
def _elementwise_loss(call: OpCall, outputs: Outputs) -> list[int]:
    whole = max(tensor.numel for tensor in call.inputs) * wide_itemsize(outputs[0])
    count = 2 + ("logits" in call.op.name() and len(call.inputs) > 2)
    count -= call.op in KEEPS_ELEMENTS and outputs[0].dtype not in HALF
    return [whole] * count + [min(whole // 4, 1 << 22) + 512] * (outputs[0].device.type == "cuda")
