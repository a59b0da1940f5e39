"""Everything that rests on torch's internals: sdpa's backends, what they allocate, and fused optimizers.

`scaled_dot_product_attention` falls back to a quadratic backend without a word; a named backend cannot.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from snugfit_kernels._common.sizes import HALF_DTYPES, Sizes

# The tiles of ATen's FlashAttentionKernel.cpp: (from this many queries on, queries in a tile), and keys.
_CPU_QUERY_TILES = ((768, 256), (192, 64), (0, 32))
_CPU_KEY_TILE = 512

# Measured on an H200: 272 bytes in three allocations, whatever the shape. The rest is a margin.
CUDNN_WORKSPACE_BYTES = 4096


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    """sdpa's cuDNN backend on 4-D operands, or None if it is switched off or does not take them."""
    operands = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, False)
    aligned = all(tensor.data_ptr() % 16 == 0 for tensor in (query, key, value))
    if not aligned or not torch.backends.cuda.can_use_cudnn_attention(operands):
        return None
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    result: Tensor = operator(query, key, value, None, False, scale=scale)[0]
    return result


def attention_to_differentiate(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`attend` is sdpa. Torch 2.11 files cuDNN's backward plans without the cotangent's strides.

    A call with other strides than the first of its shape then reads the wrong memory. So the cotangent is
    laid out as the result, and a dropout that is lower in its last bit keeps these plans apart from those
    of eager calls. For no dropout, that is minus zero.
    """
    if query.is_cuda and query.dtype in HALF_DTYPES:
        dropout_p = dropout_p * (1 - torch.finfo(torch.float32).eps) or -0.0
    result = attend(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    if result.grad_fn is not None and "Cudnn" in result.grad_fn.name():
        result.grad_fn.register_prehook(functools.partial(_laid_out, result.stride()))
    return result


def _laid_out(stride: Sizes, cotangents: Sequence[Any]) -> tuple[Any, ...] | None:
    first, *others = cotangents
    if first is None or all(
        n == 1 or a == b for n, a, b in zip(first.shape, first.stride(), stride, strict=True)
    ):
        return None
    return first.new_empty_strided(first.shape, stride).copy_(first), *others


def cpu_flash(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """sdpa's flash kernel for the CPU, on 4-D operands of one batch shape whose last stride is 1."""
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    result: Tensor = operator(query, key, value, attn_mask=mask, scale=scale)[0]
    return result


def cpu_flash_workspace(block: Sizes, keys: int, head_size: int, dtype: torch.dtype, threads: int) -> int:
    """The bytes that `cpu_flash` allocates beyond its result, for queries of shape (*block, head_size)."""
    rows = min(block[-1], next(tile for start, tile in _CPU_QUERY_TILES if block[-1] >= start))
    columns = min(keys, _CPU_KEY_TILE)
    logsumexp, accumulators = math.prod(block), threads * rows * (columns + 2 + head_size)
    if dtype not in HALF_DTYPES:
        return (logsumexp + accumulators) * dtype.itemsize
    halves = threads * rows * (columns + 1)
    if _packs_operands():  # copies of all keys and values, padded to even sizes, and each thread's staging
        halves += (2 * math.prod(block[:-1]) * (keys + 1) + threads * (rows + columns)) * (head_size + 1)
    return (logsumexp + accumulators) * 4 + halves * dtype.itemsize


@functools.cache
def _packs_operands() -> bool:
    """Whether the kernel may repack half-precision operands, which it does for AMX's matrix units."""
    return bool(torch.cpu._is_amx_tile_supported())


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside an operator's kernel, which runs below it."""
    keys: Any = torch._C.DispatchKey
    exclude = torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, False),
        exclude(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
