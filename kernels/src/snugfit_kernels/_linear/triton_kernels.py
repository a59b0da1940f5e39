# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernels of `linear`, whose source is rows of any strides."""

import triton
import triton.language as tl

from snugfit_kernels._common.triton_parts import row_offsets, split_float


@triton.jit
def split_kernel(
    weight: tl.tensor,
    highs: tl.tensor,
    lows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    pitch: tl.tensor,
    column_step: tl.tensor,
    depth_step: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A weight's two tf32 parts, in rows of `pitch` that end in zeros."""
    across = pitch // TILE
    column = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    inner = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    exists = (column < columns) & (inner < depth)
    high, low = split_float(tl.load(weight + column * column_step + inner * depth_step, exists, 0.0))
    tl.store(highs + column * pitch + inner, high, column < columns)
    tl.store(lows + column * pitch + inner, low, column < columns)


@triton.jit
def linear_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    highs: tl.tensor,
    lows: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    sizes: tl.tuple,
    steps: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    pitch: tl.tensor,
    source_step: tl.tensor,
    column_step: tl.tensor,
    depth_step: tl.tensor,
    bias_step: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    # Neighbouring programs cover a band of GROUP tiles' rows, so both operands come from the L2 cache.
    across, down = tl.cdiv(columns, WIDTH), tl.cdiv(rows, HEIGHT)
    first, place = tl.program_id(0) // (GROUP * across) * GROUP, tl.program_id(0) % (GROUP * across)
    band = tl.minimum(down - first, GROUP)
    row = (first + place % band).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    column = (place // band).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    has_row, has_column = (row < rows)[:, None], (column < columns)[None, :]
    starts, inner = source + row_offsets(row, sizes, steps)[:, None], tl.arange(0, DEPTH).to(tl.int64)
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for start in range(0, depth, DEPTH):
        at = (start + inner)[None, :]
        high, low = split_float(tl.load(starts + at * source_step, has_row & (at < depth), 0.0))
        parts = column[None, :] * pitch + (start + inner)[:, None]
        its_high, its_low = tl.load(highs + parts, has_column, 0.0), tl.load(lows + parts, has_column, 0.0)
        term = tl.dot(high, its_low, tl.dot(low, its_high, input_precision="tf32"), input_precision="tf32")
        # Tensor cores round their sums towards zero, so only short ones are left to them.
        total += tl.dot(high, its_high, term, input_precision="tf32")
    # The low part of an infinity is NaN. Such a tile is made again with plain arithmetic.
    if tl.max((total != total).to(tl.int32)):
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        ours, theirs = starts, weight + column[None, :] * column_step
        for _ in range(depth):
            total += tl.load(ours, has_row, 0.0) * tl.load(theirs, has_column, 0.0)
            ours, theirs = ours + source_step, theirs + depth_step
    if bias is not None:
        total += tl.load(bias + column[None, :] * bias_step, has_column)
    tl.store(result + row[:, None] * columns + column[None, :], total, has_row & has_column)
