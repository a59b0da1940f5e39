"""Where autograd's real formula differs from the one that it gives for tensors with no data.

A plan runs the formula that was traced, so this bears only on the estimate of a step that runs as it is.
`tests/test_operator_sweep.py` measures each entry.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from snugfit._graph.infer import infer
from snugfit._graph.layouts import is_dense_channels_last
from snugfit._graph.values import instances, is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._operators import entry, operators

MAY_TAKE_LESS = set(
    operators(
        "prod cumprod linalg_vander mish quantile nanquantile cosine_similarity triplet_margin_loss trapz "
        "trapezoid mvlgamma clamp.Tensor clamp_min.Tensor clamp_max.Tensor fmax fmin slice.Tensor select.int "
        "tensor_split hsplit vsplit dsplit split.Tensor split_with_sizes chunk unbind.int"
    )
)
"""These have a cheaper formula for most values, or join pieces that the traced one first pads."""

_UNMEASURED = set(operators("div.Tensor_mode div_.Tensor_mode gradient diagonal_scatter lu_unpack"))


def is_unverified(call: OpCall) -> bool:
    """Of a call that gets a gradient."""
    named = call.named()
    return named.get("reduce") == "prod" or (
        call.op in _UNMEASURED and named.get("rounding_mode", True) is not None
    )


_REDUCTION_BYTES = 32 << 20
_MORE: dict[Any, Callable[[OpCall, TensorMetadata], int]] = {}


def more_bytes(call: OpCall) -> int:
    """The most that the real backward pass takes beyond the traced one."""
    if call.op not in _MORE:
        return 0
    tensors = [*call.inputs, *instances(infer(call).output, TensorMetadata)]
    return _MORE[call.op](call, max(tensors, key=lambda each: each.nbytes))


@entry(_MORE, "as_strided as_strided_copy as_strided_scatter")
def _overlaps(call: OpCall, largest: TensorMetadata) -> int:
    """It numbers the elements of the storage, and counts how often each is read."""
    return largest.numel * (16 + 2 * largest.dtype.itemsize)


@entry(_MORE, "masked_fill.Tensor index_put.default")
def _picked(call: OpCall, largest: TensorMetadata) -> int:
    """The gradient of what was written is picked out by the mask."""
    has_mask = any(each.dtype == torch.bool for each in call.inputs)
    return largest.numel * (8 * max(largest.ndim, 2) + largest.dtype.itemsize) * has_mask


@entry(_MORE, "max.default min.default median.default nanmedian.default")
def _counted(call: OpCall, largest: TensorMetadata) -> int:
    """The ties are counted in int64."""
    return 2 * largest.numel


@entry(
    _MORE, "prod.dim_int cumprod scatter_reduce.two max_pool1d max_unpool2d embedding_bag native_group_norm"
)
@entry(_MORE, "angle ceil floor round trunc sign sgn fill.Scalar linalg_matrix_power")
def _with_copies(call: OpCall, largest: TensorMetadata) -> int:
    """Of operands; or where the gradient is zero, the cotangent, which a graph does not compute."""
    return 3 * largest.nbytes


@entry(_MORE, "batch_norm.default dropout.default")
def _slow_path(call: OpCall, largest: TensorMetadata) -> int:
    """CUDA's for a tensor with gaps, or with its dimensions in another order. Batch norm's reduces slowly."""
    source = call.inputs[0]
    if source.device.type != "cuda" or is_contiguous(source) or is_dense_channels_last(source):
        return 0
    return largest.nbytes + _REDUCTION_BYTES * ("norm" in call.op.name() and source.ndim == 2)


@entry(_MORE, "mse_loss smooth_l1_loss huber_loss cross_entropy_loss")
def _turned(call: OpCall, largest: TensorMetadata) -> int:
    """The gradient is made contiguous, and is then laid out as its input."""
    has_soft_labels = call.inputs[0].shape == call.inputs[1].shape
    return largest.nbytes * (has_soft_labels and not all(map(is_contiguous, call.inputs)))


@entry(_MORE, "scaled_dot_product_attention.default")
def _spelled_attention(call: OpCall, largest: TensorMetadata) -> int:
    """With no fused kernel, each product keeps a copy of an operand that it has to broadcast or turn."""
    query, key = call.inputs[:2]
    is_odd = query.ndim != key.ndim or any(each.stride[-1] != 1 for each in call.inputs[:3])
    # The CPU's dropout keeps its mask in the dtype of the scores.
    scores = query.numel // max(query.shape[-1], 1) * key.shape[-2] * bool(call["dropout_p"])
    return max(query.dtype.itemsize, 4) * (2 * largest.numel * is_odd + scores * (query.device.type == "cpu"))
