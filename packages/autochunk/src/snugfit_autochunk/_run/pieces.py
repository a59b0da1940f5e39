"""Streams the pieces of a loop between a tensor on the host and its slot on the device."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from snugfit.internal.layouts import dense_strides, memory_order
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._run.transfers import Copy, OnHost, bytes_of

Place = tuple[int, int, int]
"""The loop's dimension, its number of blocks, and the elements of a unit."""
Trips = tuple[int, int, int, int]
"""In units: the loop's extent, a piece, and the halo before and after it."""


class PieceCopies(Copy):
    """In a dense tensor, a range of one dimension is a set of rows of equal length and equal distance."""

    def __init__(self, whole: OnHost, slot: Tensor, place: Place, trips: Trips, is_read: bool) -> None:
        dim, blocks, inner = place
        size, step = whole.shape[dim] // blocks, whole.strides[dim] * slot.itemsize
        self._whole, self._is_read, self._pitch = whole, is_read, size * step
        self._rows = bytes_of(slot).view(whole.nbytes // self._pitch, -1)
        extent, chunk, before, after = trips
        units = ((max(start - before, 0), start + chunk + after) for start in range(0, extent, chunk))
        self._spans = ((a * inner * step, (b * inner if b < extent else size) * step) for a, b in units)

    def copy_next(self, slot: Tensor) -> None:
        if span := next(self._spans, None):
            pairs = [pair[:: -1 if self._is_read else 1] for pair in self._beside(*span)]
            self.start(self._whole.host, slot, pairs, is_aside=not self._is_read)

    def _beside(self, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        """These bytes of each row, on the host and in the slot. An extent may begin or end within a row."""
        pitch, width, end = self._pitch, stop - start, -start
        for extent in self._whole.views():
            begin, end = end, end + len(extent)
            first, last = -(-begin // pitch), (end - width) // pitch + 1
            edges = {min(max(row, 0), len(self._rows)) for row in (first - 1, first, last, last + 1)}
            for top, bottom in pairwise(sorted(edges)):
                left, right = max(begin - top * pitch, 0), min(end - (bottom - 1) * pitch, width)
                if left < right:
                    here = self._rows[top:bottom, left:right]
                    yield extent[top * pitch + left - begin :].as_strided(here.shape, (pitch, 1)), here


def pieces_from(whole: OnHost, slot: Tensor, place: Place, trips: Trips) -> PieceCopies:
    """The first piece starts to arrive. The slot is laid out as the tensor really was."""
    order = memory_order(TensorMetadata.of(slot)._replace(shape=whole.shape, stride=whole.strides))
    slot.as_strided_(slot.shape, dense_strides(slot.shape, order))
    (pieces := PieceCopies(whole, slot, place, trips, is_read=True)).copy_next(slot)
    return pieces


def pieces_to(whole: OnHost, slot: Tensor, place: Place, trips: Trips) -> PieceCopies:
    whole.host.catch_up()
    return PieceCopies(whole, slot, place, trips, is_read=False)


def copy_next(pieces: PieceCopies, slot: Tensor) -> None:
    pieces.copy_next(slot)
