"""The temporaries of kernels that work element by element."""

from __future__ import annotations

import torch

from snugfit._graph.layouts import HALF
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.copies import copies, perhaps, wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Guess, Outputs
from snugfit_meta_prop._operators import entry, operators


def promoted(call: OpCall, output: TensorMetadata) -> list[int]:
    """The CPU converts each input to the common dtype first, where CUDA converts as it reads."""
    tensors = call.inputs
    if call.op in _HAS_CONDITION:
        tensors = tuple(t for at, t in enumerate(tensors) if at != _HAS_CONDITION[call.op])
    common = output.dtype
    for tensor in tensors:
        common = torch.promote_types(common, tensor.dtype) if tensor.shape else common
    if output.dtype == torch.bool and not (
        common.is_floating_point or common.is_complex or call.op in _HAS_CONDITION
    ):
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
    output, name = outputs[0], call.op.name()
    if len({tensor.dtype for tensor in call.inputs}) > 1:
        return [Guess(whole)] * 4
    is_reduced, staging = (
        call["reduction"] != 0,
        [min(whole // 4, 1 << 22) + 512] * (output.device.type == "cuda"),
    )
    # The losses of single elements are kept apart from the result only if the result is smaller.
    each = [whole // wide_itemsize(output) * output.dtype.itemsize] * is_reduced
    if "logits" in name:  # Its `log_sigmoid` has a second result, and wants a contiguous input.
        more = 1 + (not is_reduced or output.dtype in HALF) + (len(call.inputs) > 2)
        return [*each, *perhaps([*[whole] * more, *copies(call.inputs[:1]), *staging])]
    widened = [whole] * (is_reduced and output.dtype in HALF)
    return [*each, *perhaps([*widened, *staging])]


@entry(TEMPORARIES, "log_sigmoid.default log_sigmoid_forward.default")
def _log_sigmoid(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU keeps a second result for the backward pass."""
    on_cpu, kept = outputs[0].device.type == "cpu", [outputs[0].nbytes] * (len(outputs) == 1)
    return [*kept, *copies(call.inputs)] * on_cpu


@entry(TEMPORARIES, "bernoulli.default bernoulli_.Tensor")
def _bernoulli(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA wants the probabilities in full precision."""
    probabilities = call.inputs[-1]
    return perhaps([probabilities.numel * 8]) * (probabilities.device.type == "cuda")


@entry(TEMPORARIES, "isinf.default")
def _isinf(call: OpCall, outputs: Outputs) -> list[int]:
    """It compares the magnitudes, or those of each part."""
    source = call.inputs[0]
    if source.dtype.is_complex:
        return [source.nbytes // 2, source.numel]
    return [source.nbytes] * source.dtype.is_floating_point


@entry(TEMPORARIES, "ldexp.Tensor ldexp_.default mvlgamma.default mvlgamma_.default")
def _spelled_out(call: OpCall, outputs: Outputs) -> list[int]:
    return [Guess(outputs[0].numel * 2 * wide_itemsize(outputs[0]) * (1 + call.named().get("p", 0)))]
