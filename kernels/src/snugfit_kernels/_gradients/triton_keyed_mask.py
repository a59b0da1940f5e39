# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel of `keyed_mask`. A line is one index of all axes but the last."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["threshold", "lines"])
def keyed_mask_kernel(
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    threshold: tl.tensor,
    sizes: tl.tuple,
    row_steps: tl.tuple,
    column_steps: tl.tuple,
    lines: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(sizes) - 1
    tiles = tl.cdiv(sizes[LAST], WIDTH)
    line = (tl.program_id(0) // tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    along = (tl.program_id(0) % tiles).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (line < lines) & (along < sizes[LAST])
    index = line
    for axis in tl.static_range(LAST - 1, 0, -1):
        rows += index % sizes[axis] * row_steps[axis]
        columns += index % sizes[axis] * column_steps[axis]
        index = index // sizes[axis]
    keys = tl.load(rows + index * row_steps[0] + along * row_steps[LAST], inside)
    keys += tl.load(columns + index * column_steps[0] + along * column_steps[LAST], inside)
    mixed = keys.to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    tl.store(mask + line * sizes[LAST] + along, (mixed.to(tl.int64, bitcast=True) >> 32) >= threshold, inside)
