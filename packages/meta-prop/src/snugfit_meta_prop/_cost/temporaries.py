"""What kernels allocate besides their outputs: the entry in the table, or else the rule for their kind."""

from __future__ import annotations

from snugfit._graph.effects import is_foreign
from snugfit.plugin import OpCall
from snugfit_meta_prop._cost.copies import copies, transposing_tile
from snugfit_meta_prop._cost.elementwise import promoted
from snugfit_meta_prop._cost.reductions import reduction_temporaries
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import REDUCTIONS, is_pointwise, operators

# These only want their tensors contiguous.
_NO_WORKSPACE = set(
    operators(
        "full zeros ones empty arange eye linspace scalar_tensor rand randn randint rand_like randn_like "
        "new_empty_strided tril triu tril_.default triu_.default stack index_select scatter scatter_.src "
        "scatter_.value scatter_add glu pixel_shuffle pixel_unshuffle _softmax _log_softmax nll_loss_forward "
        "nll_loss2d_forward native_batch_norm native_layer_norm reflection_pad1d replication_pad1d dot "
        "fill_.Scalar fill_.Tensor zero_.default bernoulli_.float uniform_.default normal_.default "
        "masked_fill_.Scalar masked_fill_.Tensor floor_divide_.Tensor _prelu_kernel "
        "grid_sampler_2d grid_sampler_3d histc _assert_async _assert_tensor_metadata"
    )
)
_NUMBERS_GO_TO_DEVICE = set(operators("where pow.Scalar float_power.Scalar"))
_CONVERTS_ITSELF = set(operators("_to_copy copy.default copy_.default clone contiguous fill"))


def own_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """The sizes of the allocations alive at the kernel's peak; None if the operator has no entry."""
    return TEMPORARIES[call.op](call, outputs) if call.op in TEMPORARIES else None


def usual_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    if call.op in _CONVERTS_ITSELF:
        moves = len({t.device for t in (*call.inputs, *outputs)}) > 1
        return copies(call.inputs) if moves else transposing_tile(call.inputs)
    if is_pointwise(call.op):
        if outputs[0].device.type == "cpu":
            return promoted(call, outputs[0])
        if call.op in _NUMBERS_GO_TO_DEVICE:
            return [16 for each in call.args if isinstance(each, int | float)]
        # A real result, such as a magnitude, is first computed as a complex one.
        return [t.nbytes for t in call.inputs[:1] if t.dtype.is_complex and not outputs[0].dtype.is_complex]
    if call.op in REDUCTIONS:
        return reduction_temporaries(call, outputs)
    if call.op in _NO_WORKSPACE or is_foreign(call.op):
        return copies([*call.inputs, *outputs])
    # Nobody has measured this kernel, and unknown is not zero: allow a copy of its inputs and two results.
    return [tensor.nbytes for tensor in (*call.inputs, *outputs, *outputs)]
