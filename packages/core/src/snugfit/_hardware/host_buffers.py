"""Host memory that a device can copy to and from while it computes."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from snugfit._errors import SnugfitError
from snugfit._text.sizes import format_size
from snugfit._torch_private import has_storage, plain_dispatch

_ADDRESSABLE = weakref.WeakSet[torch.UntypedStorage]()
_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped
_BY_ADDRESS = 4  # cudaMemcpyDefault
_MOST_PITCH = 2**31 - 1
_PROBE_BYTES, _RUNS = 8 << 20, 4


class _Pages(mmap.mmap):
    pinned: tuple[int, torch.device] | None = None

    def __del__(self) -> None:
        if self.pinned is not None:
            with suppress(Exception):  # The driver may be gone, as Python exits.
                torch.cuda.synchronize(self.pinned[1])
                torch.cuda.cudart().cudaHostUnregister(self.pinned[0])


def host_zeros(numel: int, dtype: torch.dtype, device: torch.device, must_pin: bool = True) -> torch.Tensor:
    """Host memory of just that size, pinned for `device`. torch's own pinning rounds up to a power of two.

    Copies work without pinning too, but they are slower and hold the caller up.
    """
    if numel == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    pages = _Pages(-1, numel * dtype.itemsize, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(pages, dtype=dtype)
    if device.type == "cuda":
        # The driver would fault the pages in on one core.
        with suppress(*() if must_pin else [SnugfitError]):
            _pin(pages, tensor.zero_().data_ptr(), device)
    return tensor


def _pin(pages: _Pages, address: int, device: torch.device) -> None:
    # A fork, as for a DataLoader's worker, would copy pinned pages or part them from the card's mapping.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_DONTFORK)
    with torch.cuda.device(device):
        code = int(torch.cuda.cudart().cudaHostRegister(address, len(pages), _PORTABLE_AND_MAPPED))
    if code:
        with suppress(RuntimeError):  # CUDA keeps the error, and torch raises it at the next launch.
            torch.ones(1, device=device)
        raise SnugfitError(
            f"{format_size(len(pages))} more of host memory could not be pinned (CUDA error {code}). "
            "Give a smaller host_budget."
        )
    pages.pinned = address, device


def copy_rows(target: torch.Tensor, source: torch.Tensor) -> None:
    """Starts to copy bytes, or rows of bytes with gaps between them, to or from the host.

    torch would gather such rows on the CPU and wait for the copy, whereas the card's engine skips the gaps.
    """
    card = target if target.is_cuda else source
    if target.ndim == 1 or len(target) == 1 or not card.is_cuda or torch.version.cuda is None:
        target.copy_(source, non_blocking=True)
    elif max(target.stride(0), source.stride(0)) > _MOST_PITCH:
        for pair in zip(target, source, strict=True):
            copy_rows(*pair)
    else:
        ends = target.data_ptr(), target.stride(0), source.data_ptr(), source.stride(0)
        stream = torch.cuda.current_stream(card.device).cuda_stream
        torch.cuda.check_error(
            _runtime().cudaMemcpy2DAsync(*ends, *reversed(target.shape), _BY_ADDRESS, stream)
        )


@cache
def _runtime() -> Any:
    major = str(torch.version.cuda).split(".")[0]
    runtime = ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}")
    runtime.cudaMemcpy2DAsync.argtypes = *(c_void_p, c_size_t) * 2, c_size_t, c_size_t, c_int, c_void_p
    runtime.cudaHostGetDevicePointer.argtypes = c_void_p, c_void_p, c_int
    return runtime


def addressable(
    pinned: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype,
    layout: tuple[Sequence[int], Sequence[int]] | None = None,
    on_free: Callable[[], None] = lambda: None,
) -> torch.Tensor:
    """Those bytes as a tensor of the device, whose kernels then reach them over the link.

    It is flat, unless `layout` gives a shape and strides.
    """
    weakref.finalize(array := pinned.numpy(), on_free)
    if device.type == "cpu":
        storage = torch.from_numpy(array).untyped_storage()
    else:
        with torch.cuda.device(device):
            address = c_void_p()
            torch.cuda.check_error(
                _runtime().cudaHostGetDevicePointer(ctypes.byref(address), pinned.data_ptr(), 0)
            )
            interface = {"shape": array.shape, "typestr": "|u1", "data": (address.value, False), "version": 2}
            storage = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=interface, array=array), device=device
            ).untyped_storage()
    _ADDRESSABLE.add(storage)
    shape, strides = layout or ([len(pinned) // dtype.itemsize], [1])
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def is_left_on_host(tensor: torch.Tensor) -> bool:
    """Whether it takes none of its device's memory."""
    return bool(_ADDRESSABLE) and has_storage(tensor) and tensor.untyped_storage() in _ADDRESSABLE


@cache
def measured_link(device: torch.device) -> float | None:
    """In bytes a second; None if nothing can be pinned. Hosts differ by a factor of two.

    A copy would take room from the budget, so a kernel reads the host's memory where it lies.
    """
    with plain_dispatch(), torch.cuda.device(device), suppress(SnugfitError):
        probe = addressable(host_zeros(_RUNS * _PROBE_BYTES, torch.uint8, device), device, torch.float32)
        times = []
        for part in probe.chunk(_RUNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in "12")
            start.record()
            part.sum()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return float(_PROBE_BYTES / min(times))
    return None
