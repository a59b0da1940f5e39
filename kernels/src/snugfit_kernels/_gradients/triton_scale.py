# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel of `scale_`."""

import triton
import triton.language as tl


@triton.jit
def scale_kernel(tensor: tl.tensor, factor: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> None:
    number = tl.load(factor).to(tl.float32)
    if number != 1.0:
        at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
        tl.store(tensor + at, tl.load(tensor + at, at < length).to(tl.float32) * number, at < length)
