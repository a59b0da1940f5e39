"""Frozen weights that stay in the files they were loaded from. The system reads their pages on demand.

Each mapping is private, so nothing that is written into it reaches the file.
"""

import mmap
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import FileRange, Sealed
from snugfit.internal.devices import CPU, host_zeros
from snugfit_elixir_chunk import _torch_private as private

aten = torch.ops.aten
# In elements. It bounds the temporaries of a conversion or a comparison.
_PIECE = 1 << 20
# Linux would set memory aside for all of a private mapping, and refuse a file that is larger than the host.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class MappedFile:
    """It stays readable if it is deleted, or if another file takes its name."""

    def __init__(self, where: FileRange) -> None:
        self._where = where
        try:
            self._descriptor = os.open(where.file, os.O_RDONLY)
        except OSError as error:
            raise self._changed() from error
        weakref.finalize(self, os.close, self._descriptor)
        self.pages = self.new_pages()
        self._lent: tuple[weakref.ref[Any], weakref.ref[mmap.mmap]] | None = None

    def check(self) -> None:
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != self._where.stamp:
            raise self._changed()

    def pages_for(self, user: object) -> mmap.mmap:
        """A mapping that only `user` has. There is one for all of its tensors, as each takes a descriptor."""
        pages = self._lent[1]() if self._lent and self._lent[0]() is user else None
        if pages is None:
            self._lent = weakref.ref(user), weakref.ref(pages := self.new_pages())
        return pages

    def new_pages(self) -> mmap.mmap:
        self.check()
        if sys.platform == "linux":
            return mmap.mmap(self._descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)

    def _changed(self) -> SnugfitError:
        return SnugfitError(
            f"{self._where.file} has changed or gone since load_safetensors, and the model reads weights "
            "from it. Load the model again, and save to another place."
        )


class MappedRange:
    """A flat weight of `dtype`, or a stretch of one. Its file may hold it in another dtype."""

    def __init__(self, file: MappedFile, where: FileRange, dtype: torch.dtype) -> None:
        self.file, self.numel, self._where, self._dtype = file, where.numel, where, dtype
        self._values, self._is_changed = values_in(file.pages, where), False

    def expect(self) -> None:
        """The system reads ahead, while the card ends the work that a copy has to wait for."""
        start = self._where.start_byte // mmap.PAGESIZE * mmap.PAGESIZE
        length = self._where.start_byte - start + self.numel * self._where.dtype.itemsize
        with suppress(AttributeError, OSError):
            self.file.pages.madvise(mmap.MADV_WILLNEED, start, length)

    def read(self, start: int, target: torch.Tensor) -> None:
        """The copies block: pages that are not pinned can travel no other way."""
        is_direct = self._values.dtype == self._dtype == target.dtype
        for own, part in self._pairs(start, target, len(target) if is_direct else _PIECE):
            part.copy_(own if target.dtype == self._dtype else own.to(self._dtype))

    def write(self, start: int, source: torch.Tensor) -> None:
        """Only a change takes memory, so a checkpoint of the same weights loads within the budget."""
        pairs = self._pairs(start, source, _PIECE)
        if all(torch.equal(self._bytes(own), self._bytes(part)) for own, part in pairs):
            return
        if self._values.dtype != self._dtype:
            self._values = host_zeros(self.numel, self._dtype, CPU).copy_(self._values)
        self._is_changed = True
        for own, part in self._pairs(start, source, _PIECE):
            own.copy_(part)

    def copy_for(self, state: dict[str, Any], dtype: torch.dtype) -> torch.Tensor | None:
        """One that takes no memory until it is written into, if the file has just those values."""
        if self._is_changed or not isinstance(state, OrderedDict) or dtype != self._where.dtype:
            return None
        return (
            values_in(self.file.pages_for(state), self._where) if holds_exactly(self._dtype, dtype) else None
        )

    def _pairs(self, start: int, other: torch.Tensor, length: int) -> Iterator[tuple[torch.Tensor, ...]]:
        return zip(self._values[start : start + len(other)].split(length), other.split(length), strict=True)

    def _bytes(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(CPU).to(self._dtype).contiguous().view(torch.uint8)


def values_in(pages: mmap.mmap, where: FileRange) -> torch.Tensor:
    return torch.frombuffer(pages, dtype=where.dtype, count=where.numel, offset=where.start_byte)


def holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    are_floats = wide.is_floating_point and narrow.is_floating_point
    return wide == narrow or (are_floats and wide.itemsize > narrow.itemsize)


class _Members(Sealed):
    def __init__(self, weights: Sequence[tuple[int, MappedRange]]) -> None:
        self._weights, self._files = weights, {weight.file for _, weight in weights}

    def within(self, start: int, flat: torch.Tensor) -> list[tuple[MappedRange, int, torch.Tensor]]:
        """Each weight that meets `flat` when that lies at `start`: with where in it, and that part."""
        for file in self._files:
            file.check()
        spans = ((w, at, max(at, start), min(at + w.numel, start + len(flat))) for at, w in self._weights)
        return [(w, low - at, flat[low - start : high - start]) for w, at, low, high in spans if low < high]


class MappedShard(torch.Tensor):
    """A chunk's shard whose weights lie apart in their files. It can be sliced, and copied from and into."""

    _members: _Members
    _start: int
    __torch_function__ = private.NO_TORCH_FUNCTION

    @staticmethod
    def of(weights: Sequence[tuple[int, MappedRange]], size: int, dtype: torch.dtype) -> "MappedShard":
        """Each weight comes with its offset from the shard's start."""
        return _part(_Members(weights), 0, (size,), dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own, kwargs = args[0], kwargs or {}
        if op is aten.copy_.default and isinstance(own, MappedShard):
            for weight, start, part in own._members.within(own._start, args[1].expand(own.shape).reshape(-1)):
                weight.write(start, part)
            return own
        if op is aten.copy_.default and own.is_contiguous() and own.shape == args[1].shape:
            parts = args[1]._members.within(args[1]._start, own.view(-1))
            for weight, _, part in parts if own.is_cuda else ():
                if len(part) == weight.numel:
                    weight.expect()
            for weight, start, part in parts:
                weight.read(start, part)
            return own
        if op.is_view and isinstance(own, MappedShard):
            view = op(torch.empty(own.shape, dtype=own.dtype, device="meta"), *args[1:], **kwargs)
            if view.is_contiguous() and view.dtype == own.dtype:
                return _part(own._members, own._start + view.storage_offset(), view.shape, own.dtype)
        raise NotImplementedError(f"{op} cannot take weights that are mapped from their files.")

    def data_ptr(self) -> int:
        return 0

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"mapped {self.dtype}{list(self.shape)}"


def _part(members: _Members, start: int, shape: Sequence[int], dtype: torch.dtype) -> MappedShard:
    with torch.inference_mode(False):
        part = private.without_data(MappedShard, shape, None, None, dtype, CPU)
    part._members, part._start = members, start
    return part
