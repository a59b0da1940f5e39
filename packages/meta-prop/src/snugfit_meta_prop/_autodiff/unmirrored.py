"""Where autograd's real formula differs from the one that it gives for tensors with no data.

A plan runs the formula that was traced, so this bears only on the estimate of a step that runs as it is.
`tests/test_operator_sweep.py` measures each entry.
"""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit.internal.layouts import is_contiguous, is_dense, is_dense_channels_last
from snugfit.internal.operators import infer, instances, operators
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._tables.costs import BEYOND_TRACED
from snugfit_meta_prop._tables.operators import entry

_MAY_TAKE_LESS = set(
    operators(
        "prod cumprod linalg_vander mish quantile nanquantile cosine_similarity triplet_margin_loss trapz "
        "trapezoid mvlgamma clamp.Tensor clamp_min.Tensor clamp_max.Tensor fmax fmin slice.Tensor "
        "select.int tensor_split hsplit vsplit dsplit split.Tensor split_with_sizes chunk unbind.int "
        "broadcast_tensors diff cumulative_trapezoid slice_scatter take trace maximum minimum max.other "
        "min.other relu threshold hardtanh rms_norm cdist binary_cross_entropy "
        "binary_cross_entropy_with_logits kl_div cosine_embedding_loss margin_ranking_loss "
        "linalg_matrix_power linalg_multi_dot rnn_relu_cell rnn_tanh_cell fft_ihfft2 fft_ihfftn "
        "conv1d.padding conv2d.padding conv3d.padding"
    )
)
"""These work in place, have a cheaper formula for most values, or join pieces that the traced one pads."""

_UNMEASURED = set(operators("div.Tensor_mode div_.Tensor_mode gradient diagonal_scatter lu_unpack"))


def may_take_less(op: Any, inputs: Sequence[Any]) -> bool:
    """A product reads a complex conjugate with no copy, too.

    Attention on other than four dimensions is spelled out, and each of its steps frees what it saved.
    """
    if op is torch.ops.aten.scaled_dot_product_attention.default and inputs[0].ndim != 4:
        return True
    return op in _MAY_TAKE_LESS or any(
        isinstance(each, TensorMetadata) and each.dtype.is_complex for each in inputs
    )


def is_unverified(call: OpCall) -> bool:
    """Of a call that gets a gradient."""
    named = call.named()
    if call.op is torch.ops.aten.batch_norm.default:
        source = call.inputs[0]
        return source.device.type == "cuda" and source.ndim == 2 and not is_dense(source)
    if call.op is torch.ops.aten.scaled_dot_product_attention.default:
        operands = call.inputs[:3]  # No fused kernel takes these, and each product may keep a copy.
        return any(each.ndim != operands[0].ndim or each.stride[-1] != 1 for each in operands)
    return named.get("reduce") == "prod" or (
        call.op in _UNMEASURED and named.get("rounding_mode", True) is not None
    )


def more_bytes(call: OpCall) -> int:
    """The most that the real backward pass takes beyond the traced one."""
    if call.op not in BEYOND_TRACED:
        return 0
    tensors = [*call.inputs, *instances(infer(call).output, TensorMetadata)]
    return BEYOND_TRACED[call.op](call, max(tensors, key=lambda each: each.nbytes))


@entry(
    BEYOND_TRACED,
    "prod.dim_int scatter_reduce.two max_pool1d max_unpool2d embedding_bag native_group_norm",
)
@entry(
    BEYOND_TRACED, "angle ceil floor round trunc sign sgn fill.Scalar linalg_matrix_power native_layer_norm"
)
def _with_copies(call: OpCall, largest: TensorMetadata) -> int:
    """Of operands; or where the gradient is zero, the cotangent, which a graph does not compute."""
    return 3 * largest.nbytes


@entry(BEYOND_TRACED, "batch_norm.default dropout.default")
def _slow_path(call: OpCall, largest: TensorMetadata) -> int:
    """CUDA's for a tensor with gaps, or with its dimensions in another order."""
    source = call.inputs[0]
    if source.device.type != "cuda" or is_contiguous(source) or is_dense_channels_last(source):
        return 0
    return largest.nbytes


@entry(BEYOND_TRACED, "linear.default")
def _of_one_row(call: OpCall, largest: TensorMetadata) -> int:
    """cuBLAS copies a vector that is one number expanded, as the input or its cotangent may be."""
    source, weight = call.inputs[:2]
    return (
        sum(weight.shape) * source.dtype.itemsize + 1024
        if source.ndim == 1 and source.device.type == "cuda"
        else 0
    )
