# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernels of cross-entropy. Each reads the logits once, in tiles of `HEIGHT` rows."""

import triton
import triton.language as tl

from snugfit_kernels._common.triton_parts import LOWEST


@triton.jit(do_not_specialize=["rows"])
def rows_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    highests: tl.tensor,
    log_totals: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_step: tl.tensor,
    class_step: tl.tensor,
    label_step: tl.tensor,
    SMOOTHED: tl.constexpr,
    PARTIAL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    inside = row < rows
    starts = logits + row * row_step
    highest, total = tl.full([HEIGHT], LOWEST, tl.float32), tl.zeros([HEIGHT], tl.float32)
    summed = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for start in range(0, classes, WIDTH):
        column = start + tl.arange(0, WIDTH).to(tl.int64)[None, :]
        exists = inside[:, None] & (column < classes)
        tile = tl.load(starts[:, None] + column * class_step, exists, -float("inf")).to(tl.float32)
        raised = tl.maximum(highest, tl.max(tile, 1))
        total = total * tl.exp(highest - raised) + tl.sum(tl.exp(tile - raised[:, None]), 1)
        highest = raised
        if SMOOTHED:
            summed += tl.where(exists, tile, 0.0)
    label = tl.load(labels + row * label_step, inside, -1)
    picked = on * tl.load(starts + label * class_step, (label >= 0) & (label < classes), 0.0).to(tl.float32)
    if SMOOTHED:
        picked += off * tl.sum(summed, 1)
    log_total = tl.log(total)
    tl.store(losses + row, picked if PARTIAL else highest - picked + log_total, inside)
    tl.store(highests + row, highest, inside)
    tl.store(log_totals + row, log_total, inside)


@triton.jit(do_not_specialize=["rows"])
def gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    highests: tl.tensor,
    log_totals: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_step: tl.tensor,
    class_step: tl.tensor,
    result_row_step: tl.tensor,
    result_class_step: tl.tensor,
    label_step: tl.tensor,
    highest_step: tl.tensor,
    log_total_step: tl.tensor,
    scale_step: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(classes, WIDTH)
    row = (tl.program_id(0) // tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % tiles).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = row < rows
    exists = inside & (column < classes)
    tile = tl.load(logits + row * row_step + column * class_step, exists).to(tl.float32)
    tile -= tl.load(highests + row * highest_step, inside)
    tile = tl.exp(tile - tl.load(log_totals + row * log_total_step, inside))
    tile -= tl.where(column == tl.load(labels + row * label_step, inside), on + off, off)
    tile *= tl.load(scales + row * scale_step, inside)
    tl.store(result + row * result_row_step + column * result_class_step, tile, exists)
