"""What kernels allocate besides their outputs: the entry in the table, or else the rule for their kind."""

from __future__ import annotations

import torch

from snugfit._graph.effects import is_foreign
from snugfit._graph.infer import output_device
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost import simple_kernels
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.elementwise import promoted
from snugfit_meta_prop._cost.reductions import reduction_temporaries
from snugfit_meta_prop._cost.tables import TEMPORARIES, Guess, Outputs
from snugfit_meta_prop._operators import REDUCTIONS, is_pointwise, operators

_NUMBERS_GO_TO_DEVICE = set(operators("where pow.Scalar float_power.Scalar"))
_CONVERTS_ITSELF = set(operators("_to_copy copy.default copy_.default clone contiguous fill"))
_READS_ONLY_SHAPES = set(operators("zeros_like ones_like full_like empty_like"))
_CONVERTS_ON_CUDA = set(
    operators("clamp.default clamp_min.default clamp_max.default pow.Tensor_Scalar square")
)


def own_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """The sizes of the allocations alive at the kernel's peak; None if the operator has no entry."""
    return TEMPORARIES[call.op](call, outputs) if call.op in TEMPORARIES else None


def usual_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    if call.op in _CONVERTS_ITSELF:
        moves = len({t.device for t in (*call.inputs, *outputs)}) > 1
        return copies(call.inputs) * moves
    if call.op in _READS_ONLY_SHAPES:
        return []
    if is_pointwise(call.op):
        if outputs[0].device.type == "cpu" or call.op in _CONVERTS_ON_CUDA:
            return promoted(call, outputs[0])
        if call.op in _NUMBERS_GO_TO_DEVICE:
            return [16 for each in call.args if isinstance(each, int | float)]
        # A real result, such as a magnitude, is first computed as a complex one.
        is_real = outputs[0].dtype.is_floating_point
        return [t.nbytes for t in call.inputs[:1] if t.dtype.is_complex and is_real]
    if call.op in REDUCTIONS:
        return reduction_temporaries(call, outputs)
    device = output_device(call).type
    if call.op in simple_kernels.NO_WORKSPACE.get(device, ()) or torch.Tag.inplace_view in call.op.tags:
        return []
    if call.op in simple_kernels.COPIES_FIRST_INPUT.get(device, ()):
        return copies(call.inputs[:1])
    if call.op in simple_kernels.COPIES_INPUTS.get(device, ()):
        return copies(call.inputs)
    if call.op in simple_kernels.PERHAPS_COPIES.get(device, ()) or is_foreign(call.op):
        return perhaps(copies([*call.inputs, *outputs]))
    # Unknown is not zero: allow a copy of its inputs and two results.
    return [Guess(tensor.nbytes) for tensor in (*call.inputs, *outputs, *outputs)]
