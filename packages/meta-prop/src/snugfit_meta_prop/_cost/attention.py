"""The temporaries of attention, which depend on the backend that torch picks."""

from __future__ import annotations

import math

import torch

from snugfit._graph.infer import meta_arguments, plain_dispatch
from snugfit._graph.layouts import (
    HALF,
    attention_backend,
)
from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels import attention_workspace
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._cost.copies import copies, wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import FUSED_ATTENTION, entry


@entry(TEMPORARIES, [FUSED_ATTENTION])
def _fused_attention(call: OpCall, outputs: Outputs) -> list[int]:
    with plain_dispatch():
        query, key, value, biases, keep, fill, _ = meta_arguments(call)[0]
        return [attention_workspace(query, key, value, biases, keep, outputs[0].device.type, fill=fill)]


@entry(TEMPORARIES, "scaled_dot_product_attention.default")
def _attention(call: OpCall, outputs: Outputs) -> list[int]:
    named, output = call.named(), outputs[0]
    query, key, value = named["query"], named["key"], named["value"]
    rows, keys, wide = math.prod(output.shape[:-1]), key.shape[-2], wide_itemsize(query)
    sizes, backend = mask_copies(call), attention_backend(call)
    if backend == "math":
        return sizes + _math_attention(call, output)
    if output.device.type == "cuda":
        if backend == "cudnn":
            return [*sizes, 1 << 16]
        if backend == "efficient":
            return sizes + [4 * output.numel] * (value.shape[-1] > 128 and output.dtype in HALF) + [1024]
        padded = [t.nbytes * 2 for t in (query, key, value, output)] * (query.shape[-1] % 8 != 0)
        # With too few rows to fill the card, flash attention splits the keys and keeps partial results.
        splits = min(128, keys // 128 + 1, 2 * 132 * 64 * 2 // max(math.prod(output.shape[:2]) * 64, rows))
        return [*padded, 4 * rows, 1024, *[splits * 4 * (output.numel + rows)] * (splits > 1)]
    return [*sizes, rows * wide, *cpu_flash_temporaries(call)]


def mask_copies(call: OpCall) -> list[int]:
    """Attention turns a mask of booleans into numbers. CUDA's fused kernels then pad its rows to eights."""
    (query, key), mask = call.inputs[:2], call["attn_mask"]
    if mask is None:
        return []
    keys, size, converts = key.shape[-2], query.dtype.itemsize, mask.dtype == torch.bool
    ragged = mask.stride[-1] != 1 or any(step % 8 for step in mask.stride[:-1])
    ragged |= converts and mask.shape[-1] % 8 != 0
    pads = ragged and query.device.type == "cuda" and attention_backend(call) != "math"
    return [mask.numel * size] * converts + [mask.numel // max(mask.shape[-1], 1) * (keys + 8) * size] * pads


def cpu_flash_temporaries(call: OpCall) -> list[int]:
    (query, key, value), mask = call.inputs[:3], call["attn_mask"]
    block = min(query.shape[-2], 256 if query.shape[-2] >= 768 else 64 if query.shape[-2] >= 192 else 32)
    span, threads = min(key.shape[-2], 512), torch.get_num_threads()
    sizes = [threads * block * (span + 2 + value.shape[-1]) * wide_itemsize(query)]
    if query.dtype in HALF:
        sizes += [threads * ((block + query.shape[-1] + 1) * (span + 1) * 2 + (1 << 16))]
        sizes += [key.nbytes, value.nbytes] * private.cpu_has_amx()
    return sizes + copies([mask] if mask is not None and mask.stride[-1] != 1 else [])


def _math_attention(call: OpCall, output: TensorMetadata) -> list[int]:
    """In float32 at least: scaled copies of the operands, the scores, their softmax and a mask of -inf."""
    query, key, value = call.inputs[:3]
    batch, wide = math.prod(output.shape[:-2]), wide_itemsize(query)
    scores = batch * query.shape[-2] * key.shape[-2]
    sides = [batch * math.prod(tensor.shape[-2:]) * wide for tensor in (query, key, value)]
    half, grouped = query.dtype in HALF, bool(call["enable_gqa"]) and key.shape[:-2] != query.shape[:-2]
    sizes = [scores * wide, scores * wide, scores * (wide + 1 if call["dropout_p"] else 2 if half else 1)]
    sizes += [sides[0], sides[1], *sides * half, *sides[1:] * grouped, output.numel * wide * half]
    sizes += sides[2:] * (not is_contiguous(value))
    sizes += [query.shape[-2] * key.shape[-2] * (wide + 1)] * bool(call["is_causal"])
    return [*sizes, batch * query.shape[-2]]
