"""The operator `snugfit::keyed_mask`: a dropout mask that is the same however it is cut into pieces.

Each element is a hash of its own key, `rows + columns`. The hash is SplitMix64 without its last shift, which
does not reach the high bits that are compared.
"""

import math

import torch
from torch import Tensor

from snugfit_kernels._common.operator import block_limit_bytes, blocks_of, define, leading_block, shaped
from snugfit_kernels._common.sizes import SCALAR_BYTES, Sizes, allocated_bytes
from snugfit_kernels._common.switch import UnlessItFails, uses_triton

_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_TILE, _WIDEST_TILE = 2048, 256


def keyed_mask_twin(rows: Tensor, columns: Tensor, p: float) -> Tensor:
    mixed = (rows + columns) * _GAMMA
    for shift, factor in _ROUNDS:
        mixed = (mixed ^ ((mixed >> shift) & (2 ** (64 - shift) - 1))) * factor
    return (mixed >> 32) >= _threshold(p)


def keyed_mask_workspace(shape: Sizes, device_type: str) -> int:
    if uses_triton(device_type) or not math.prod(shape):
        return 0
    count = math.prod(_block(shape, device_type))
    return 2 * allocated_bytes(count, torch.int64, device_type) + SCALAR_BYTES


def _threshold(p: float) -> int:
    return round(p * 2**32) - 2**31


def _block(shape: Sizes, device_type: str) -> Sizes:
    return leading_block(shape, block_limit_bytes(device_type) // 16)


def mask_in_blocks(rows: Tensor, columns: Tensor, p: float, mask: Tensor) -> None:
    block = _block(mask.shape, mask.device.type)
    buffers = [rows.new_empty(math.prod(block)) for _ in range(2)]
    for part in blocks_of(mask.shape, block):
        target = mask[part]
        mixed, shifted = (shaped(buffer, target.shape) for buffer in buffers)
        torch.add(rows[part], columns[part], out=mixed).mul_(_GAMMA)
        for shift, factor in _ROUNDS:
            torch.bitwise_right_shift(mixed, shift, out=shifted).bitwise_and_(2 ** (64 - shift) - 1)
            mixed.bitwise_xor_(shifted).mul_(factor)
        torch.ge(mixed.bitwise_right_shift_(32), _threshold(p), out=target)


def mask_in_tiles(rows: Tensor, columns: Tensor, p: float, mask: Tensor) -> None:
    from snugfit_kernels._gradients.triton_keyed_mask import keyed_mask_kernel

    axes = [each for each in zip(mask.shape, rows.stride(), columns.stride(), strict=True) if each[0] > 1]
    sizes, row_steps, column_steps = zip(*[(1, 0, 0)] * (2 - len(axes)), *axes, strict=True)
    width = min(1 << (sizes[-1] - 1).bit_length(), _WIDEST_TILE)
    lines, height = math.prod(sizes[:-1]), _TILE // width
    grid = (-(-lines // height) * -(-sizes[-1] // width),)
    layout = (sizes, row_steps, column_steps, lines)
    keyed_mask_kernel[grid](rows, columns, mask, _threshold(p), *layout, height, width)


def _new_mask(rows: Tensor, columns: Tensor, p: float) -> Tensor:
    if not rows.dtype == columns.dtype == torch.int64:
        raise TypeError(f"keyed_mask needs int64 keys, got {rows.dtype} and {columns.dtype}.")
    if not 0 <= p <= 1:
        raise ValueError(f"keyed_mask needs a probability between 0 and 1, got {p}.")
    return rows.new_empty(torch.broadcast_tensors(rows, columns)[0].shape, dtype=torch.bool)


def _run(rows: Tensor, columns: Tensor, p: float) -> Tensor:
    mask = _new_mask(rows, columns, p)
    if not mask.numel():
        return mask
    operands = rows.expand(mask.shape), columns.expand(mask.shape), p, mask
    if uses_triton(mask.device.type):
        with UnlessItFails():
            mask_in_tiles(*operands)
            return mask
    mask_in_blocks(*operands)
    return mask


define("keyed_mask(Tensor rows, Tensor columns, float p) -> Tensor", _run, _new_mask)
