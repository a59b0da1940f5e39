"""The temporaries of kernels that have no entry of their own: element-wise ones, reductions, and those that
take nothing or only contiguous copies. `tests/test_operator_sweep.py` measures each. Any other is a guess.
"""

from typing import Any

import torch

from snugfit.internal.effects import is_foreign
from snugfit.internal.operators import operators, output_device
from snugfit.plugin import OpCall
from snugfit_meta_prop._ops.elementwise import promoted
from snugfit_meta_prop._ops.reductions import reduction_temporaries
from snugfit_meta_prop._tables.costs import Guess, Outputs, copies, perhaps
from snugfit_meta_prop._tables.operators import REDUCTIONS, is_pointwise

_NUMBERS_GO_TO_DEVICE = set(operators("where pow.Scalar float_power.Scalar"))
_CONVERTS_ITSELF = set(operators("_to_copy copy.default copy_.default clone contiguous fill"))
_READS_ONLY_SHAPES = set(operators("zeros_like ones_like full_like empty_like"))
_CONVERTS_ON_CUDA = set(
    operators("clamp.default clamp_min.default clamp_max.default pow.Tensor_Scalar square")
)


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
    if call.op in _NO_WORKSPACE.get(device, ()) or torch.Tag.inplace_view in call.op.tags:
        return []
    if call.op in _COPIES_FIRST_INPUT.get(device, ()):
        return copies(call.inputs[:1])
    if call.op in _COPIES_INPUTS.get(device, ()):
        return copies(call.inputs)
    if call.op in _PERHAPS_COPIES.get(device, ()) or is_foreign(call.op):
        return perhaps(copies([*call.inputs, *outputs]))
    # Unknown is not zero: allow a copy of its inputs and two results.
    return [Guess(tensor.nbytes) for tensor in (*call.inputs, *outputs, *outputs)]


def _by_device(both: str, cpu: str = "", cuda: str = "") -> dict[str, set[Any]]:
    return {"cpu": set(operators(f"{both} {cpu}")), "cuda": set(operators(f"{both} {cuda}"))}


_NO_WORKSPACE = _by_device(
    "full zeros ones empty empty_permuted arange eye linspace logspace scalar_tensor rand randn "
    "randint rand_like randn_like randint_like new_empty new_empty_strided new_full new_ones new_zeros "
    "tril_indices triu_indices hann_window hamming_window fill_.Scalar fill_.Tensor zero_.default "
    "bernoulli_.float uniform_.default normal_.default cauchy_.default exponential_.default "
    "geometric_.default log_normal_.default random_.default random_.to random_.from normal.float_float "
    "masked_fill_.Scalar masked_fill_.Tensor index_fill.int_Scalar index_fill.int_Tensor "
    "index_fill_.int_Scalar index_fill_.int_Tensor put put_.default take alias_copy as_strided_copy "
    "diagonal_copy expand_copy permute_copy unfold_copy unsqueeze_copy view_copy block_diag diag_embed "
    "diagonal_backward complex polar rot90 glu linalg_cross _prelu_kernel _pdist_forward "
    "_weight_norm_interface _weight_norm_interface_backward grid_sampler_2d grid_sampler_3d "
    "grid_sampler_3d_backward log_sigmoid_backward rrelu_with_noise_backward resize_.default "
    "resize_as_.default _assert_async _assert_tensor_metadata",
    cpu="cumsum_.default cumprod_.default cummax cummin logcumsumexp "
    "mode trace randperm _adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d_backward "
    "_ctc_loss _pdist_backward hash_tensor _linalg_check_errors",
    cuda="tril triu tril_.default triu_.default channel_shuffle pixel_shuffle pixel_unshuffle "
    "replication_pad2d_backward replication_pad3d replication_pad3d_backward squeeze_copy t_copy "
    "transpose_copy narrow_copy addr addr_.default floor_divide_.Tensor index_reduce "
    "index_reduce_.default fractional_max_pool2d fractional_max_pool3d grid_sampler_2d_backward "
    "_thnn_fused_lstm_cell "
    "_thnn_fused_lstm_cell_backward_impl cudnn_batch_norm_backward",
)
_COPIES_FIRST_INPUT = _by_device(
    "_adaptive_avg_pool3d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward",
    cpu="adaptive_max_pool2d_backward grid_sampler_2d_backward replication_pad3d_backward",
    cuda="reflection_pad2d_backward avg_pool3d_backward",
)
_COPIES_INPUTS = _by_device(
    "_softmax _log_softmax nll_loss2d_forward reflection_pad1d replication_pad1d max_unpool3d "
    "_upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward "
    "_upsample_nearest_exact1d_backward _upsample_nearest_exact3d_backward",
    cpu="fractional_max_pool2d fractional_max_pool3d narrow_copy multi_margin_loss "
    "segment_reduce _segment_reduce_backward",
    cuda="nll_loss_forward max_unpool2d kthvalue median.dim nanmedian.dim cummax cummin logcumsumexp",
)
_PERHAPS_COPIES = _by_device(
    "diagonal_scatter adaptive_max_pool2d _is_all_true _is_any_true",
    cpu="nll_loss_forward tril triu tril_.default triu_.default pixel_shuffle pixel_unshuffle "
    "channel_shuffle histc max_unpool2d reflection_pad2d_backward replication_pad2d_backward "
    "replication_pad3d squeeze_copy",
    cuda="adaptive_max_pool2d_backward _adaptive_avg_pool3d adaptive_max_pool3d cudnn_batch_norm "
    "cumsum_.default",
)
