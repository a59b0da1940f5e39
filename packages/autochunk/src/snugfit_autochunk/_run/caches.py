"""Leaves a call's cache on the host, as tensors that the device's kernels read over the link."""

import threading
from collections import deque
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from snugfit.internal.calls import Sealed
from snugfit.internal.devices import addressable, host_zeros
from snugfit.internal.layouts import dense_strides, memory_order
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._run.transfers import Copy, HostMemory, bytes_of, dense

SLACK = 1.125
"""How much larger than its tensor a buffer may be."""
_POOLS = WeakValueDictionary[torch.device, "CachePool"]()


class CachePool(Sealed):
    """Pinning is slow and a cache grows with each call, so a buffer has room to spare and is used again."""

    __name__ = "cache_pool"

    def __init__(self, device: torch.device) -> None:
        self.host, self._lock = HostMemory.of(device), threading.Lock()
        self.returned = deque[Tensor]()
        """A finaliser adds to these, at any moment."""
        self._free: list[Tensor] = []

    @classmethod
    def of(cls, device: torch.device) -> "CachePool":
        return _POOLS.setdefault(device, cls(device))

    def take(self, size: int) -> Tensor:
        most = int(size * SLACK)
        with self._lock, torch.inference_mode(False):
            self._free += [self.returned.pop() for _ in range(len(self.returned))]
            for at, buffer in enumerate(self._free):
                if size <= len(buffer) <= most:
                    return self._free.pop(at)
            self._free.clear()
            return host_zeros(most, torch.uint8, self.host.device)


class _Leaving(Copy):
    result: Tensor


def leave(pool: CachePool, tensor: Tensor) -> _Leaving:
    copy, tensor = _Leaving(), dense(tensor)
    buffer, meta = pool.take(tensor.nbytes), TensorMetadata.of(tensor)
    used, layout = buffer[: tensor.nbytes], (meta.shape, dense_strides(meta.shape, memory_order(meta)))
    copy.result = addressable(used, tensor.device, tensor.dtype, layout, lambda: pool.returned.append(buffer))
    copy.start(pool.host, tensor, [(used, bytes_of(tensor))])
    return copy


def left(copy: _Leaving) -> Tensor:
    return copy.result
