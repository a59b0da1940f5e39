# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel of `layer_norm`, whose source is rows of any strides."""

import triton
import triton.language as tl

from snugfit_kernels._common.triton_parts import row_offsets


@triton.jit
def layer_norm_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    eps: tl.tensor,
    sizes: tl.tuple,
    steps: tl.tuple,
    rows: tl.tensor,
    column_step: tl.tensor,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.arange(0, PADDED).to(tl.int64)[None, :]
    exists = (row < rows)[:, None] & (column < WIDTH)
    tile = tl.load(source + row_offsets(row, sizes, steps)[:, None] + column * column_step, exists, 0.0)
    tile = tile.to(tl.float32)
    # The second mean takes out the first one's rounding, which is large where a row's mean dwarfs its spread.
    for _ in tl.static_range(1 + (source.dtype.element_ty == tl.float32)):
        tile = tl.where(exists, tile - (tl.sum(tile, 1) / WIDTH)[:, None], 0.0)
    tile *= tl.div_rn(1.0, tl.sqrt_rn(tl.sum(tile * tile, 1) / WIDTH + eps))[:, None]
    if weight is not None:
        tile *= tl.load(weight + column * weight_step, column < WIDTH).to(tl.float32)
    if bias is not None:
        tile += tl.load(bias + column * bias_step, column < WIDTH).to(tl.float32)
    tl.store(result + row[:, None] * WIDTH + column, tile, exists)
