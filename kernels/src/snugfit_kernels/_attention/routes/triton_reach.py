# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel that reads a mask's reach, and the function by which the other kernels use it."""

import triton
import triton.language as tl

from snugfit_kernels._common.triton_parts import matrix_at

_MASKED, LOWEST_SEEN = tl.constexpr(-6e4), tl.constexpr(-1e4)


@triton.jit
def reach_kernel(
    mask: tl.tensor,
    bounds: tl.tensor,
    fill: tl.tensor,
    strides: tl.tuple,
    inner_batch: tl.tuple,
    length: tl.tensor,
    others: tl.tensor,
    IS_KEEP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For each row, over all matrices: the end of what it sees, and how far the start is from `others`."""
    across, down = tl.cdiv(others, TILE), tl.cdiv(length, TILE)
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    rows = tl.program_id(0) // across % down * TILE + tl.arange(0, TILE)
    mask = matrix_at(mask, strides, tl.program_id(0) // across // down, inner_batch)
    mask += (
        rows[:, None].to(tl.int64) * strides[len(strides) - 2]
        + columns.to(tl.int64) * strides[len(strides) - 1]
    )
    inside = (rows[:, None] < length) & (columns < others)
    tile = tl.load(mask, inside, 0)
    is_seen = inside & ((tile != 0) | (fill > _MASKED) if IS_KEEP else ~(tile.to(tl.float32) <= _MASKED))
    end = tl.max(tl.where(is_seen, columns + 1, 0), 1)
    tl.atomic_max(bounds + rows, end, end > 0, "relaxed")
    tl.atomic_max(
        bounds + length + rows, tl.max(tl.where(is_seen, others - columns, 0), 1), end > 0, "relaxed"
    )


@triton.jit
def reached(
    bounds: tl.tensor, rows: tl.tensor, length: tl.tensor, others: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The first tile that any of these rows sees, and the one after the last."""
    start = others - tl.max(tl.load(bounds + length + rows, rows < length, 0))
    end = tl.cdiv(tl.max(tl.load(bounds + rows, rows < length, 0)), TILE)
    return tl.minimum(start // TILE, end), end
