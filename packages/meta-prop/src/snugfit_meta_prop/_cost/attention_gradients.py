"""What torch's fused attention kernels keep for a backward pass, and allocate in it.

The figures for CUDA are read from torch's sources, and lean high.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from snugfit._graph.layouts import HALF, attention_backend
from snugfit._graph.values import dense_strides, has_strides
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.attention import cpu_flash_temporaries, mask_copies
from snugfit_meta_prop._cost.copies import copies
from snugfit_meta_prop._cost.seconds import Rates
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, WORK, Outputs
from snugfit_meta_prop._operators import CPU_FLASH, CPU_FLASH_BACKWARD, entry

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# Flash attention's deterministic backward pass has an accumulator for each share of the multiprocessors.
_MOST_MULTIPROCESSORS = 192


def _up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def taped_attention(call: OpCall, wanted: Sequence[bool]) -> tuple[list[int], list[int]]:
    """For a fused `scaled_dot_product_attention` under autograd: the sizes that it saves besides its inputs
    and output, and those that its backward pass takes besides the wanted gradients."""
    (query, key, value), mask = call.inputs[:3], call["attn_mask"]
    heads, queries, keys = math.prod(query.shape[:-2]), query.shape[-2], key.shape[-2]
    size, backend = query.dtype.itemsize, attention_backend(call)
    output, statistics = heads * queries * value.shape[-1] * size, heads * _up(queries, 128) * max(size, 4)
    saved = [statistics, *mask_copies(call)[-1:]]  # Only the last copy is kept.
    # The kernels make all three gradients, and want a dense cotangent.
    backward = [
        output,
        *(each.nbytes for each, want in zip(call.inputs[:3], wanted, strict=False) if not want),
    ]
    if query.device.type != "cuda":
        return saved, backward + _cpu_workspace(query, key, mask)
    saved += [16, 16]  # The generator's seed and offset.
    backward += [output, statistics, 1 << 20]
    width = max(query.shape[-1], value.shape[-1])
    wide_row = 4 * _up(width, 32 if backend == "flash" and width <= 128 else 64)
    splits = -(-_MOST_MULTIPROCESSORS // max(heads, 1)) if torch.are_deterministic_algorithms_enabled() else 1
    backward.append(heads * _up(queries, 128) * wide_row * splits)
    if key.shape[:-2] != query.shape[:-2]:
        backward += [heads * keys * width * (size if backend == "flash" else 4)] * 2
    if backend == "efficient":
        # Wide heads accumulate their keys' and values' gradients in memory, and float32 multiplies out first.
        backward += [heads * _up(keys, 128) * wide_row] * 2 * (width > 128 and query.dtype in HALF)
        backward += [output] * (query.dtype not in HALF)
    if width % 8 and backend == "flash":  # The others take a head as it is, or not at all.
        padded = [each.nbytes // each.shape[-1] * _up(width, 8) for each in (query, key, value, query)]
        saved, backward = saved + padded, backward + padded
    if mask is not None and wanted[3]:
        # The mask's gradient is made for every head, summed, and padded as the mask was.
        backward += [heads * queries * _up(keys, 16) * size, *[mask.nbytes + 8 * heads * queries * size] * 2]
    return saved, backward


def _cpu_workspace(query: TensorMetadata, key: TensorMetadata, mask: TensorMetadata | None) -> list[int]:
    """Each thread has a block of the weights and of their gradient, and half precision a narrow copy too."""
    queries, threads = query.shape[-2], torch.get_num_threads()
    block = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    scores, half = block * min(key.shape[-2], 512), query.dtype in HALF
    sizes = [threads * (2 * scores + block) * max(query.dtype.itemsize, 4)]
    if half:
        sizes += [threads * (4 * scores + (1 << 18))]
    return sizes + copies([mask] if mask is not None and mask.stride[-1] != 1 else [])


@entry(TEMPORARIES, [CPU_FLASH])
def _flash(call: OpCall, outputs: Outputs) -> list[int]:
    return cpu_flash_temporaries(call)


@entry(TEMPORARIES, [CPU_FLASH_BACKWARD])
def _flash_backward(call: OpCall, outputs: Outputs) -> list[int]:
    cotangent, query, key = call.inputs[:3]
    as_it_is = has_strides(cotangent, dense_strides(cotangent.shape, [0, 2, 1, 3]))
    return [cotangent.nbytes] * (not as_it_is) + _cpu_workspace(query, key, call["attn_mask"])


@entry(FLOPS, [CPU_FLASH, CPU_FLASH_BACKWARD])
def _flash_flops(call: OpCall, output: TensorMetadata) -> int:
    products = 2 if call.op is CPU_FLASH else 5
    return products * output.numel * int(call["key"].shape[-2]) * (1 if call["is_causal"] else 2)


@entry(WORK, [CPU_FLASH, CPU_FLASH_BACKWARD])
def _flash_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return WORK[_ATTENTION](call, output, rates, flops, moving)
