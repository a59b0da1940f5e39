"""What torch's fused attention kernels keep for a backward pass, and allocate in it.

The figures for CUDA are read from torch's sources and lean high. They were checked on an H100.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from snugfit._graph.cards import card_of
from snugfit._graph.infer import infer
from snugfit._graph.layouts import HALF, attention_backend, attention_result
from snugfit._graph.values import dense_strides, has_strides
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.attention import (
    attention_temporaries,
    cpu_flash_temporaries,
    flash_width,
    mask_copies,
    padded_heads,
    round_up,
)
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.seconds import Rates
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, WORK, Outputs
from snugfit_meta_prop._operators import CPU_FLASH, CPU_FLASH_BACKWARD, entry

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# The efficient kernel splits the keys among at most this many blocks, if each needs accumulators in memory.
_MOST_ACCUMULATORS = 200


def taped_attention(call: OpCall, wanted: Sequence[bool]) -> tuple[list[int], list[int]]:
    """For a fused `scaled_dot_product_attention` under autograd: the sizes that it saves besides its inputs
    and output, and those that its backward pass takes besides the wanted gradients."""
    (query, key, _), mask, output = call.inputs[:3], call["attn_mask"], infer(call).output
    heads, queries, keys = math.prod(query.shape[:-2]), query.shape[-2], key.shape[-2]
    size, backend = query.dtype.itemsize, attention_backend(call, wanted)
    statistics = heads * round_up(queries, 128) * max(size, 4)
    saved = [statistics, *mask_copies(call, backend)[-1:]]  # Only the last copy is kept.
    # The kernels make all three gradients, and want a dense cotangent.
    backward = [
        output.nbytes,
        *(each.nbytes for each, want in zip(call.inputs[:3], wanted, strict=False) if not want),
    ]
    if query.device.type != "cuda":
        return saved, backward + _cpu_workspace(query, key, mask)
    saved += [16, 16, *_beyond_inference(call, output, wanted)]  # The generator's seed and offset.
    # The efficient kernel reads the result as it made it. The others may copy it.
    backward += [output.nbytes * (backend != "efficient"), statistics, 1 << 20]
    width = max(query.shape[-1], output.shape[-1])
    if key.shape[:-2] != query.shape[:-2]:
        backward += [heads * keys * round_up(width, 8) * (size if backend == "flash" else 4)] * 2
    if backend == "flash":
        # To be deterministic, each block that shares a head has its own sum of the query's gradient.
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        sums = math.ceil(card_of(query.device).multiprocessors / heads) if is_deterministic else 1
        saved += padded_heads(call)
        backward += [sums * statistics * flash_width(width), *padded_heads(call)]
    elif backend == "efficient":
        backward += _efficient_workspace(query, key, output)
    else:
        backward += [statistics * round_up(width, 64)]
    if mask is not None and wanted[3]:
        # The mask's gradient is made for every head, summed, and padded as the mask was.
        by_heads = heads * queries * round_up(keys, 16) * size
        backward += [by_heads, *[mask.nbytes + 8 * heads * queries * size] * 2]
    return saved, backward


def _beyond_inference(call: OpCall, output: TensorMetadata, wanted: Sequence[bool]) -> list[int]:
    """The call is priced and laid out as if it needed no gradients, but with them another kernel may run."""
    plain, learning = attention_backend(call), attention_backend(call, wanted)
    if plain == learning:
        return []
    before, after = (attention_temporaries(call, output, each) for each in (plain, learning))
    is_copied = not has_strides(output, attention_result(call, output, wanted).stride)
    kept = sum(mask_copies(call, learning)[-1:])
    return [max(sum(after) - sum(before) - kept, output.nbytes * is_copied)]


def _efficient_workspace(query: TensorMetadata, key: TensorMetadata, output: TensorMetadata) -> list[int]:
    """Float32 sums of the query's gradient in whole tiles, and of the others' where registers are too few."""
    heads, width = math.prod(query.shape[:-2]), max(query.shape[-1], output.shape[-1])
    rows = heads * round_up(query.shape[-2], 128)
    sizes = [rows * (4 * round_up(width, 64) + 4)]
    if query.dtype not in HALF:
        return [max(*sizes, output.nbytes + 4 * rows)]  # It multiplies the result by its cotangent first.
    if width > (128 if card_of(query.device).has_large_shared_memory else 64):
        blocks = max(min(heads * math.ceil(key.shape[-2] / 64), _MOST_ACCUMULATORS), heads)
        sizes += [blocks * 64 * 4 * round_up(width, 128)] * 2
    # Volta does that in half precision too, on float32 copies.
    return sizes + [4 * output.numel] * 3 * (card_of(query.device).capability == (7, 0))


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
    gapped = [each.nbytes for each in call.inputs[1:5] if each.stride[-1] != 1]
    return [cotangent.nbytes] * (not as_it_is) + perhaps(
        [*gapped, *_cpu_workspace(query, key, call["attn_mask"])]
    )


@entry(FLOPS, [CPU_FLASH, CPU_FLASH_BACKWARD])
def _flash_flops(call: OpCall, output: TensorMetadata) -> int:
    products = 2 if call.op is CPU_FLASH else 5
    return products * output.numel * int(call["key"].shape[-2]) * (1 if call["is_causal"] else 2)


@entry(WORK, [CPU_FLASH, CPU_FLASH_BACKWARD])
def _flash_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return WORK[_ATTENTION](call, output, rates, flops, moving)
