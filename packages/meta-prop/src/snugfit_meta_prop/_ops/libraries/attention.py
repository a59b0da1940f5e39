"""What each of torch's attention backends allocates, and what it saves for a backward pass."""

import math
from collections.abc import Sequence
from itertools import compress

import torch

from snugfit.internal.backends import attention_backend, attention_result
from snugfit.internal.devices import Settings, card_of
from snugfit.internal.layouts import HALF, has_strides, is_contiguous
from snugfit.internal.operators import infer
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._tables.costs import Perhaps, copies, largest, perhaps, wide_itemsize

# The generator's seed and offset, which CUDA's kernels return, in up to three blocks.
_RNG_STATE_BYTES = 3 * 512


def attention_temporaries(call: OpCall, output: TensorMetadata, backend: str) -> list[int]:
    sizes = mask_copies(call, backend)
    if backend == "math":
        return sizes + _math_attention(call, output)
    if output.device.type == "cuda":
        return [*sizes, *_ON_CUDA.get(backend, _flash)(call, output), _RNG_STATE_BYTES]
    statistics = math.prod(output.shape[:-1]) * wide_itemsize(output)
    return [*sizes, statistics, *perhaps(cpu_flash_temporaries(call))]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def flash_width(width: int) -> int:
    """That of the kernel which serves heads of this width."""
    return round_up(width, 32 if width <= 128 else 64)


def padded_heads(call: OpCall) -> list[int]:
    """Flash attention pads ragged heads to eights: the query, key and value, and so the result."""
    query, key, value = call.inputs[:3]
    width = query.shape[-1]
    return [each.nbytes // width * round_up(width, 8) for each in (query, key, value, query) if width % 8]


def _flash(call: OpCall, output: TensorMetadata) -> list[int]:
    """With too few rows to fill the card, it splits the keys and keeps each part's result in float32."""
    (batch, heads, queries, width), (_, key_heads, keys, _) = output.shape, call.inputs[1].shape
    rows = batch * heads * queries
    sizes = [*padded_heads(call), 4 * rows]
    if call["dropout_p"]:
        return sizes
    if queries == 1:  # The heads that share a key head become its rows.
        heads, queries = key_heads, heads // key_heads
    key_tile = 256 if width <= 64 else 128 if width <= 128 else 64
    tiles = batch * heads * math.ceil(queries / 64), math.ceil(keys / key_tile)
    splits = key_splits(*tiles, card_of(output.device).multiprocessors)
    return sizes + [4 * splits * rows, 4 * splits * rows * flash_width(width)] * (splits > 1)


def key_splits(row_tiles: int, key_tiles: int, multiprocessors: int) -> int:
    """Torch's choice: the fewest parts that keep the card at least 85% as busy as the best number does.

    Two tiles run on each multiprocessor. Torch reckons in float32, so a tie gets the larger answer here.
    """
    slots = 2 * multiprocessors
    if row_tiles > 0.8 * slots + 1e-6:
        return 1
    # Of the numbers that give parts of the same length, only the first is a candidate.
    by_length = {math.ceil(key_tiles / parts): parts for parts in range(min(128, slots, key_tiles), 0, -1)}
    busy = {parts: row_tiles * parts / round_up(row_tiles * parts, slots) for parts in by_length.values()}
    enough = 0.85 * max(busy.values()) + 1e-6
    return min(parts for parts, share in busy.items() if share >= enough)


def _efficient(call: OpCall, output: TensorMetadata) -> list[int]:
    """Wide heads are accumulated in memory."""
    is_wide = max(call.inputs[0].shape[-1], output.shape[-1]) > 128
    return [4 * output.numel] * (is_wide and output.dtype in HALF)


def _cudnn(call: OpCall, output: TensorMetadata) -> list[int]:
    """For a few queries it splits the keys too, by an unpublished rule. This allows for two waves.

    Where sizes change, flash attention may run in its place.
    """
    batch, key_heads, keys, _ = call.inputs[1].shape
    slots = 2 * card_of(output.device).multiprocessors
    splits = min(math.ceil(keys / 64), math.ceil(slots / (batch * key_heads))) * (output.shape[2] <= 16)
    own = [(1 << 16) + 4 * splits * math.prod(output.shape[:-1]) * (output.shape[-1] + 2)]
    return perhaps(largest([own, _flash(call, output) if call["attn_mask"] is None else []], output.device))


_ON_CUDA = {"flash": _flash, "efficient": _efficient, "cudnn": _cudnn}


def mask_copies(call: OpCall, backend: str) -> list[int]:
    """Attention turns a mask of booleans into numbers. The efficient kernel then pads its rows to eights."""
    (query, key), mask = call.inputs[:2], call["attn_mask"]
    if mask is None:
        return []
    keys, size, converts = key.shape[-2], query.dtype.itemsize, mask.dtype == torch.bool
    ragged = mask.stride[-1] != 1 or any(step % 8 for step in mask.stride[:-1])
    ragged |= converts and mask.shape[-1] % 8 != 0
    pads = ragged and query.device.type == "cuda" and backend != "math"
    padded = mask.numel // max(mask.shape[-1], 1) * (keys + 8) * size
    # Whether cuDNN's is padded too depends on torch's version.
    return [mask.numel * size] * converts + [padded if backend == "efficient" else Perhaps(padded)] * pads


def cpu_flash_temporaries(call: OpCall) -> list[int]:
    (query, key, value), mask = call.inputs[:3], call["attn_mask"]
    block = min(query.shape[-2], 256 if query.shape[-2] >= 768 else 64 if query.shape[-2] >= 192 else 32)
    span, threads = min(key.shape[-2], 512), torch.get_num_threads()
    sizes = [threads * block * (span + 2 + value.shape[-1]) * wide_itemsize(query)]
    if query.dtype in HALF:
        sizes += [Perhaps(threads * ((block + query.shape[-1] + 1) * (span + 1) * 2 + (1 << 16)))]
        sizes += [Perhaps(key.nbytes), Perhaps(value.nbytes)] * private.cpu_has_amx()
    sizes += [each.nbytes for each in (query, key, value) if each.stride[-1] != 1]
    return sizes + copies([mask] if mask is not None and mask.stride[-1] != 1 else [])


def _math_attention(call: OpCall, output: TensorMetadata) -> list[int]:
    """It spells the formula out, in float32 for half precision. The peak is at one of four steps."""
    query, key, value = operands = call.inputs[:3]
    wide, half, batch = wide_itemsize(query), query.dtype in HALF, math.prod(output.shape[:-2])
    rows, square = batch * query.shape[-2], query.shape[-2] * key.shape[-2]
    scores, whole = batch * square, [batch * math.prod(each.shape[-2:]) * wide for each in operands]
    grouped = [False, *(bool(call["enable_gqa"]) and t.shape[-3] != query.shape[-3] for t in (key, value))]
    kept = [query.numel * wide, *[each.numel * wide for each in operands] * half, *compress(whole, grouped)]
    kept += [square * wide, square] * bool(call["is_causal"])
    copied = [
        Perhaps(size * (each.shape[:-3] != output.shape[:-3] if is_repeated else _is_copied(each, batch)))
        for size, each, is_repeated in zip(whole, operands, grouped, strict=True)
    ]
    noise = wide if call["dropout_p"] and query.device.type == "cpu" else 1
    steps: tuple[list[int], ...] = (
        [Perhaps(whole[1] if grouped[1] else key.numel * wide), *copied[:2]],
        [*perhaps((scores * wide, scores * noise)), rows, wide],  # With a zero for the hidden rows.
        [copied[2], output.numel * wide * half],
        [scores * 2 * half, output.numel * wide * half],
    )
    sizes = [scores * wide, *kept, *largest(steps, query.device)]
    # With the sums in half precision too, all of them may be half as large.
    return perhaps(sizes) if half and Settings.now().narrow_math_attention else sizes


def _is_copied(operand: TensorMetadata, batch: int) -> bool:
    """A product copies an operand that it broadcasts, or whose batch dimensions do not merge."""
    sizes = [size for size in operand.shape[:-2] if size > 1]
    merges = is_contiguous(operand) or (len(sizes) <= 1 and operand.stride[-1] == 1)
    return math.prod(sizes) != batch or not merges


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
        return saved, backward + cpu_backward_workspace(query, key, mask)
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


def cpu_backward_workspace(
    query: TensorMetadata, key: TensorMetadata, mask: TensorMetadata | None
) -> list[int]:
    """Each thread has a block of the weights and of their gradient, and half precision a narrow copy too."""
    queries, threads = query.shape[-2], torch.get_num_threads()
    block = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    scores, half = block * min(key.shape[-2], 512), query.dtype in HALF
    sizes = [threads * (2 * scores + block) * max(query.dtype.itemsize, 4)]
    if half:
        sizes += [threads * (4 * scores + (1 << 18))]
    return sizes + copies([mask] if mask is not None and mask.stride[-1] != 1 else [])
