# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel of `dense_copy`: a tile is read along one dimension and written along another."""

import triton
import triton.language as tl


@triton.jit
def copy_kernel(
    source: tl.tensor,
    result: tl.tensor,
    sizes: tl.tuple,
    source_steps: tl.tuple,
    result_steps: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Rows are adjacent in the source and `row_step` apart in the result; columns the other way round."""
    index = tl.program_id(0).to(tl.int64)
    row = index % tl.cdiv(rows, TILE) * TILE + tl.arange(0, TILE)
    index = index // tl.cdiv(rows, TILE)
    column = index % tl.cdiv(columns, TILE) * TILE + tl.arange(0, TILE)
    index = index // tl.cdiv(columns, TILE)
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        source += index % sizes[axis] * source_steps[axis]
        result += index % sizes[axis] * result_steps[axis]
        index = index // sizes[axis]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tile = tl.load(source + row[:, None] + column[None, :] * column_step, inside)
    tl.store(result + row[:, None] * row_step + column[None, :], tile, inside)
