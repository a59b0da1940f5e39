"""Copies a plan's tensors to the host and back. On a card the copies run on a stream of their own.

A copy first waits for all that the caller's stream has been given, and the caller's stream waits for the copy
before it reads the tensor or frees it. Copies share one stream, so host memory can be reused at once. Only a
loop's results go *aside*, on a second, so that they leave while its operands arrive.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from snugfit.internal.calls import Sealed
from snugfit.internal.devices import addressable, copy_rows, host_zeros, streams_of

_HOSTS = WeakValueDictionary[tuple[torch.device, bool], "HostMemory"]()


class _Extent(NamedTuple):
    slab: int
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class HostMemory(Sealed):
    """The host memory of a device's plans. Pinning is slow, so it is kept for as long as any of them lives.

    A tensor may lie in several extents, so no more is ever pinned than was in use at once. Only those that
    are read where they lie are kept *whole*, in memory of their own.
    """

    __name__ = "host"

    def __init__(self, device: torch.device, keeps_whole: bool = False) -> None:
        self.device, self._keeps_whole, self._lock = device, keeps_whole, threading.Lock()
        self.slabs: list[Tensor] = []
        self.returned = deque[_Extent]()
        """A finaliser adds to these, at any moment."""
        self._free: list[_Extent] = []

    @classmethod
    def of(cls, device: torch.device, keeps_whole: bool = False) -> HostMemory:
        return _HOSTS.setdefault((device, keeps_whole), cls(device, keeps_whole))

    def take(self, size: int) -> list[_Extent]:
        with self._lock:
            self._free = _merged([*self._free, *(self.returned.pop() for _ in range(len(self.returned)))])
            if self._keeps_whole:
                self._free.sort(key=lambda each: (each.nbytes < size, each.nbytes))
                missing = 0 if self._free and self._free[0].nbytes >= size else size
            else:
                missing = size - sum(each.nbytes for each in self._free)
            if missing > 0:
                with torch.inference_mode(False):
                    self.slabs.append(host_zeros(missing, torch.uint8, self.device, self._keeps_whole))
                new = _Extent(len(self.slabs) - 1, 0, missing)
                self._free.insert(0 if self._keeps_whole else len(self._free), new)
            taken = []
            while size:
                slab, start, stop = self._free.pop(0)
                taken.append(_Extent(slab, start, end := min(start + size, stop)))
                self._free[:0] = [_Extent(slab, end, stop)] * (end < stop)
                size -= end - start
            return taken

    @cached_property
    def _streams(self) -> list[Any]:
        return [streams_of(self.device).Stream(self.device) for _ in range(2)]

    def copy(self, pairs: Iterable[Sequence[Tensor]], is_aside: bool) -> tuple[Any, Any]:
        """Starts to copy each second tensor into the first. Returns the caller's stream and an event."""
        api, stream = streams_of(self.device), self._streams[is_aside]
        stream.wait_stream(caller := api.current_stream(self.device))
        with api.stream(stream):
            for target, source in pairs:
                copy_rows(target, source)
        return caller, stream.record_event()

    def catch_up(self) -> None:
        """Before copies go aside into memory that an earlier one may still be reading."""
        self._streams[True].wait_stream(self._streams[False])


def _merged(extents: Iterable[_Extent]) -> list[_Extent]:
    found: list[_Extent] = []
    for each in sorted(extents):
        if found and (found[-1].slab, found[-1].stop) == each[:2]:
            each = found.pop()._replace(stop=each.stop)
        found.append(each)
    return found


class Copy:
    """One that may not have ended. Even a step that is abandoned waits for it before its tensor is freed."""

    _pending: tuple[Tensor, Any, Any] | None = None

    def start(
        self, host: HostMemory, tensor: Tensor, pairs: Iterable[Sequence[Tensor]], is_aside: bool = False
    ) -> None:
        self._pending = tensor, *host.copy(pairs, is_aside)

    def wait(self) -> None:
        if self._pending is not None:
            _, stream, event = self._pending
            stream.wait_event(event)
            self._pending = None

    def __del__(self) -> None:
        self.wait()


class OnHost(Copy):
    extents: Sequence[_Extent] = ()

    def __init__(self, host: HostMemory, nbytes: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.host, self.nbytes, self.shape, self.strides = host, nbytes, tuple(shape), tuple(strides)
        self.extents = host.take(nbytes)

    def views(self) -> list[Tensor]:
        return [self.host.slabs[slab][start:stop] for slab, start, stop in self.extents]

    def beside(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each extent, with the bytes of a dense tensor that belong there."""
        there = self.views()
        return list(zip(there, bytes_of(tensor).split([len(each) for each in there]), strict=True))

    def __del__(self) -> None:
        self.wait()
        self.host.returned.extend(self.extents)


def bytes_of(tensor: Tensor) -> Tensor:
    """Of a dense one."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def on_host(host: HostMemory, nbytes: int, shape: Sequence[int], strides: Sequence[int]) -> OnHost:
    """Room for a tensor that a loop makes in pieces."""
    return OnHost(host, nbytes, shape, strides)


def dense(tensor: Tensor) -> Tensor:
    """A kernel may have laid the tensor out otherwise than was planned, and in rare cases with holes."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    tensor = tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()
    return tensor.resolve_conj().resolve_neg()


def to_host(host: HostMemory, tensor: Tensor) -> OnHost:
    tensor = dense(tensor)
    copy = OnHost(host, tensor.nbytes, tensor.shape, tensor.stride())
    copy.start(host, tensor, copy.beside(tensor))
    return copy


def to_device(source: OnHost, buffer: Tensor) -> Copy:
    copy = Copy()
    buffer.as_strided_(buffer.shape, source.strides)
    copy.start(source.host, buffer, [pair[::-1] for pair in source.beside(buffer)])
    return copy


def addressed(source: OnHost, dtype: torch.dtype) -> Tensor:
    """The tensor where it lies. Its memory is not used again while it lives."""
    layout = source.shape, source.strides
    return addressable(source.views()[0], source.host.device, dtype, layout, source.wait)


def wait(copy: Copy, tensor: Tensor) -> None:
    """It takes the tensor only so that the plan keeps that alive until here."""
    copy.wait()
