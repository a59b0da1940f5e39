"""The kernels that take nothing besides their results, or only contiguous copies of their operands.

`tests/test_operator_sweep.py` measures each. An operator that is in no table leaves a plan unverified.
"""

from __future__ import annotations

from typing import Any

from snugfit_meta_prop._operators import operators


def _by_device(both: str, cpu: str = "", cuda: str = "") -> dict[str, set[Any]]:
    return {"cpu": set(operators(f"{both} {cpu}")), "cuda": set(operators(f"{both} {cuda}"))}


NO_WORKSPACE = _by_device(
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
    cuda="tril triu tril_.default triu_.default channel_shuffle histc pixel_shuffle pixel_unshuffle "
    "replication_pad2d_backward replication_pad3d replication_pad3d_backward squeeze_copy t_copy "
    "transpose_copy narrow_copy addr addr_.default floor_divide_.Tensor index_reduce "
    "index_reduce_.default fractional_max_pool2d fractional_max_pool3d grid_sampler_2d_backward "
    "_thnn_fused_lstm_cell "
    "_thnn_fused_lstm_cell_backward_impl cudnn_batch_norm_backward",
)
COPIES_FIRST_INPUT = _by_device(
    "_adaptive_avg_pool3d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward",
    cpu="adaptive_max_pool2d_backward grid_sampler_2d_backward replication_pad3d_backward",
    cuda="reflection_pad2d_backward avg_pool3d_backward",
)
COPIES_INPUTS = _by_device(
    "_softmax _log_softmax nll_loss2d_forward reflection_pad1d replication_pad1d max_unpool3d "
    "_upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward "
    "_upsample_nearest_exact1d_backward _upsample_nearest_exact3d_backward",
    cpu="fractional_max_pool2d fractional_max_pool3d narrow_copy multi_margin_loss "
    "segment_reduce _segment_reduce_backward",
    cuda="nll_loss_forward max_unpool2d kthvalue median.dim nanmedian.dim cummax cummin logcumsumexp",
)
PERHAPS_COPIES = _by_device(
    "diagonal_scatter adaptive_max_pool2d",
    cpu="nll_loss_forward tril triu tril_.default triu_.default pixel_shuffle pixel_unshuffle "
    "channel_shuffle histc max_unpool2d reflection_pad2d_backward replication_pad2d_backward "
    "replication_pad3d squeeze_copy",
    cuda="adaptive_max_pool2d_backward _adaptive_avg_pool3d adaptive_max_pool3d cudnn_batch_norm "
    "cumsum_.default",
)
