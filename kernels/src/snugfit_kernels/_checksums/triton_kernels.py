# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel of `checksums`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def checksum_kernel(table: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SEARCHED: tl.constexpr) -> None:
    """The rows of `table` are the runs' sums, addresses, words and first programs."""
    program, run = tl.program_id(0), -1
    for start in range(0, count, SEARCHED):
        at = start + tl.arange(0, SEARCHED)
        run += tl.sum((tl.load(table + 3 * count + at, at < count, program + 1) <= program).to(tl.int32))
    words = tl.multiple_of(tl.load(table + count + run).to(tl.pointer_type(tl.uint32)), 16)
    first = (program - tl.load(table + 3 * count + run)) * BLOCK
    left = tl.multiple_of(tl.minimum(tl.load(table + 2 * count + run) - first, BLOCK).to(tl.int32), 4)
    values = tl.load(words + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < left, 0)
    mixed = (first.to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32)) * 0x2C1B3C6D
    factors = ((mixed ^ (mixed >> 15)) * 0x297A2D39) | 1
    total = tl.sum(values.to(tl.uint64) * factors.to(tl.uint64))
    tl.atomic_add(table + run, total.to(tl.int64, bitcast=True), sem="relaxed")
