# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""A kernel that does nothing, but needs all that any kernel needs to be built and launched."""

import triton
import triton.language as tl


@triton.jit
def probe_kernel(unused: tl.tensor) -> None:
    tl.program_id(0)
