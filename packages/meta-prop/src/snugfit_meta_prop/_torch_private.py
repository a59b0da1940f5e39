"""Every use of torch's private interfaces in this package."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from snugfit.internal.calls import DispatchMode

_C: Any = torch._C


@cache
def is_composite(op: Any) -> bool:
    """Whether the operator is only a sequence of other operators, on every device."""
    name = op.name()
    if not _C._dispatch_has_kernel(name):
        return False
    has = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has(name, "CompositeImplicitAutograd") and not has(name, "CPU"))


def run_decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any], handle: Callable[..., Any]) -> Any:
    """Runs a composite operator, with `handle(op, args, kwargs)` in place of each operator that it calls."""
    with _C._AutoDispatchBelowADInplaceOrView(), DispatchMode(handle):
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@cache
def cpu_has_amx() -> bool:
    """With matrix tiles, half-precision kernels repack their operands."""
    return bool(torch.cpu._is_amx_tile_supported())


@cache
def cpu_draws_through_mkl() -> bool:
    """MKL's Bernoulli draws fill a buffer, which is dealt out by index. Torch's own go by address."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        by_rows, by_columns = torch.empty(8, 8, device="cpu"), torch.empty(8, 8, device="cpu").T
        for each in (by_rows, by_columns):
            each.bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
        return torch.equal(by_rows, by_columns)


def cpu_emulates_bfloat16() -> bool:
    """oneDNN takes bfloat16 on any processor with AVX-512, also one with no instructions for it."""
    return torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
