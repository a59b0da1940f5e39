"""Finds the fastest layout of the model state within a device and a host budget.

For each chunk size, a layout is five numbers: the cache's blocks, and how many chunks, counted from the
first that is used, have their values fused, their values on the device, their gradients there, and their
optimizer state there. The first chunks gain most: the forward pass waits for their update, and the step for
their gradients. Every layout on a grid is priced, and the grid does not depend on the budgets, so a reported
minimum works.

A weight that is larger than a block stays on the device. As a last resort on one rank, all such *oversize*
weights and their gradients stay on the host instead, where operators read them in pieces.

Where the host cannot hold all of the state, a sixth number says how many of the last chunks that have a file
are left in it. Their reads overlap with nothing.

A step is priced as tasks on two streams. The update, streamed and on the CPU at once, hides under the next
forward pass while the link is idle. Given blocks to prefetch into, transfers hide under the other work.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snugfit.internal.devices import TransferRates
from snugfit.internal.memory import Memory, Point, Stream, Task, Timeline, Use, total_seconds
from snugfit_elixir_chunk._layout import (
    STAGING_SLOTS,
    ChunkLayout,
    Packing,
    Place,
    Places,
    WeightSpec,
    pack,
    padded_bytes,
    piece_for,
    slot_bytes,
)

Array = Any
_MOST_CHUNKS = 256
_VALUE_COUNTS, _GRADIENT_COUNTS, _DISK_COUNTS = 33, 9, 9
# One for the next chunk of values, and two for gradients: one fills while the other is reduced.
_BLOCKS_TO_OVERLAP = 3
# Of a step's compute with checkpointing; without, it is a third.
_FORWARD_SHARE = 1 / 4
# An update's two temporaries of up to eight bytes an element, where no fused kernel runs.
_SCRATCH_BYTES = 16
# How often a step is taken to move an oversize weight. A loop moves it once for each trip.
_OVERSIZE_COPIES = 8
DISK_RATE = 2 << 30
"""In bytes a second. It is assumed, as a probe would time the system's cache, and the plan says so."""


@dataclass(frozen=True)
class Setting:
    """What does not depend on the layout."""

    world: int
    rates: TransferRates
    uses: Sequence[Collection[str]]
    """For each operator, the weights that it reads."""
    rounded: Callable[[int], int]
    """The most that the device's allocator counts for a request."""
    uses_disk: bool = False


@dataclass(frozen=True)
class Choice:
    """One layout of a table, beside a call that computes for so long."""

    table: Table
    index: tuple[int, ...]
    compute_seconds: float

    @cached_property
    def layout(self) -> ChunkLayout:
        return self.table.layout_at(self.index)

    @cached_property
    def timeline(self) -> Timeline:
        """Of a step, with the model state alone."""
        return self.with_waiting(0)

    def with_waiting(self, seconds: float) -> Timeline:
        """Where the call waits so long for Python, which copies may hide."""
        return self.table.timeline_at(self.index, self.compute_seconds + seconds)

    @property
    def device_bytes(self) -> int:
        return int(self.table.device_bytes[self.index])

    @property
    def is_on_device(self) -> bool:
        has_file = any(each.values is Place.DISK for each in self.layout.places)
        return not (has_file or self.timeline.peak_bytes(memory=Memory.HOST))


def packings(weights: Sequence[WeightSpec], world: int) -> list[Packing]:
    """Blocks that just hold the largest weights, and multiples of those."""
    sizes = [padded_bytes(each, world) for each in weights]
    largest, total = sorted(set(sizes), reverse=True)[:4], sum(sizes)
    wanted = {*largest, *(n * size for size in largest[:2] for n in (2, 4) if n * size <= total // 8)}
    unit = 1024 * world
    blocks = sorted({-(-max(size, total // _MOST_CHUNKS) // unit) * unit for size in wanted})
    return [Packing(size, pack(weights, size, world), piece_for(size, world)) for size in blocks]


class Table:
    """Every layout of one packing. Arrays have an axis for the cache, the grid, and the state's count."""

    def __init__(self, packing: Packing, setting: Setting) -> None:
        self.packing, self._setting, self.uses_disk = packing, setting, setting.uses_disk
        self.rates, chunks, world = setting.rates, packing.chunks, setting.world
        self._order = np.arange(len(chunks))
        self._whole = np.array([chunk.nbytes for chunk in chunks])
        self._shard = self._whole // world
        self._itemsize = np.array([chunk.kind.dtype.itemsize for chunk in chunks])
        self._state = np.array(
            [chunk.size // world * chunk.kind.state_bytes + chunk.own_state_bytes for chunk in chunks]
        )
        self._has_gradient = np.array([chunk.kind.has_gradient for chunk in chunks])
        self._is_trained = np.array([chunk.kind.state is not None for chunk in chunks])
        self._has_master = np.array([chunk.kind.has_master for chunk in chunks])
        self._is_large, self.allows_oversize = self._whole > packing.block_bytes, False
        self._values, self._gradients = self._grid()
        self._oversize_bytes = (self._whole * (self._is_large & (self._values == Place.HOST))).sum(-1)[
            :, None
        ]
        owner = {
            name: at
            for at, chunk in enumerate(chunks)
            if chunk.nbytes <= packing.block_bytes
            for name in chunk.offsets
        }
        together = max(
            (len({owner[name] for name in use if name in owner}) for use in setting.uses), default=1
        )
        is_cached = ((self._values != Place.WHOLE) | (self._gradients != Place.WHOLE)) & ~self._is_large
        self.chunks_together = max(together, 1)
        """Every layout's cache has room for so many."""
        least = self.chunks_together + (world > 1)
        self._blocks = np.array([[least], [least + _BLOCKS_TO_OVERLAP]]) * is_cached.any(-1)
        self._count_bytes()
        self._count_seconds(is_cached)

    def _grid(self) -> tuple[Array, Array]:
        count, is_alone = len(self._order), self._setting.world == 1
        fused, gradients = (
            np.unique(np.linspace(0, count, n).round()) for n in (_VALUE_COUNTS, _GRADIENT_COUNTS)
        )
        if not self._has_gradient.any():
            fused, gradients = np.arange(count + 1.0), gradients[:1]
        rows = {(f, d, g) for f in fused for d in ([f] if is_alone else [f, count]) for g in gradients}
        rows |= {(0, d, g) for d in fused for g in gradients if not is_alone}
        first = self._order < np.array(sorted(rows)).T[..., None]
        is_large = self._is_large
        values = np.where(first[0] | is_large, Place.WHOLE, np.where(first[1], Place.DEVICE, Place.HOST))
        kept = np.where(first[2], Place.WHOLE if is_alone else Place.DEVICE, Place.HOST)
        values, gradients = self._with_disk(
            values, np.where(is_large | ~self._has_gradient, Place.WHOLE, kept)
        )
        if not (is_alone and is_large.any()):
            return values, gradients
        away = (
            np.where(is_large, Place.HOST, values),
            np.where(is_large & self._has_gradient, Place.HOST, gradients),
        )
        return np.concatenate([values, away[0]]), np.concatenate([gradients, away[1]])

    def allowing_oversize(self, allows: bool = True) -> Table:
        (table := copy(self)).allows_oversize = allows
        return table

    def _with_disk(self, values: Array, gradients: Array) -> tuple[Array, Array]:
        """More rows, for those that have chunks on the host that could stay in their files."""
        has_file = np.array([chunk.kind.is_in_file for chunk in self.packing.chunks])
        from_end = np.cumsum(has_file[::-1])[::-1]
        grids, before = [(values, gradients)], values
        for count in np.linspace(0, has_file.sum(), _DISK_COUNTS).round() if self.uses_disk else ():
            found = np.where(has_file & (from_end <= count) & (values == Place.HOST), Place.DISK, values)
            is_new, before = (found != before).any(-1), found
            grids.append((found[is_new], gradients[is_new]))
        return np.concatenate([each for each, _ in grids]), np.concatenate([each for _, each in grids])

    def _by_state(self, on_device: Array, on_host: Array) -> Array:
        """The sum over chunks, for each count of chunks whose state is on the device."""
        first, last = (np.broadcast_to(each, self._values.shape) for each in (on_device, on_host))
        before, after = np.cumsum(first, -1), np.cumsum(last[:, ::-1], -1)[:, ::-1]
        return np.pad(before, ((0, 0), (1, 0))) + np.pad(after, ((0, 0), (0, 1)))

    def _count_bytes(self) -> None:
        rounded, packing = self._setting.rounded, self.packing
        whole, shard, state = (
            np.array([rounded(int(n)) for n in each]) for each in (self._whole, self._shard, self._state)
        )
        device = host = np.zeros(self._values.shape, np.int64)
        for places, exists in ((self._values, 1), (self._gradients, self._has_gradient)):
            # Each chunk also has a scalar that its tensors point at, and one for its norm.
            device = device + exists * (np.choose(places, [0, shard, whole], mode="clip") + 2 * rounded(8))
            host = host + exists * (places == Place.HOST) * self._shard
        self._travels = self._is_trained & ((self._values == Place.HOST) | (self._gradients == Place.HOST))
        is_staged = self._by_state(1 * self._travels, 1 * (self._travels | (self._state > 0))) > 0
        slot, scratch = slot_bytes(packing), rounded(_SCRATCH_BYTES * packing.piece) * self._is_trained.any()
        staging = is_staged * STAGING_SLOTS * rounded(slot) + scratch
        cache = self._blocks[..., None] * rounded(packing.block_bytes)
        # A piece of an oversize weight is as large as a block, or else is one row.
        rows = np.array([chunk.longest for chunk in packing.chunks]) * self._itemsize * self._is_large
        cache = cache + (self._oversize_bytes > 0) * rounded(max(packing.block_bytes, int(rows.max())))
        self.device_bytes = self._by_state(device + state, device) + staging + cache
        self.host_bytes = self._by_state(host, host + self._state) + is_staged * STAGING_SLOTS * slot

    def _count_seconds(self, is_cached: Array) -> None:
        rates, trains = self.rates, bool(self._has_gradient.any())
        values_away, gradients_away = self._values <= Place.HOST, self._gradients == Place.HOST
        fetches = np.where(self._values == Place.WHOLE, self._is_trained, 1 + trains)
        collectives = (fetches + self._has_gradient) * self._whole / rates.gather
        copies = self._shard * (fetches * values_away / rates.up + gradients_away / rates.down)
        self._traffic = (collectives + copies).sum(-1)[:, None]
        self._forward_copies = (self._shard * values_away).sum(-1)[:, None] / rates.up
        transfers = is_cached * fetches + self._has_gradient
        self._latency = transfers.sum(-1)[:, None] * rates.latency_seconds
        self._reads = (fetches * self._shard * (self._values == Place.DISK)).sum(-1)[:, None] / DISK_RATE
        self._reads = self._reads + _OVERSIZE_COPIES * self._oversize_bytes / rates.up
        touched = self._is_trained * (self._state + 2 * self._shard)
        up = self._is_trained * self._shard * (1 * gradients_away + (values_away & ~self._has_master))
        moved = np.maximum(up, self._is_trained * self._shard * values_away)
        pieces = -(-self._shard // self._itemsize // self.packing.piece)
        halved = np.array([chunk.kind.has_remainder for chunk in self.packing.chunks]) & ~values_away
        self._streamed = (
            moved + self._state - halved * self._shard
        ) / rates.both_ways + pieces * rates.latency_seconds
        bounced = self._shard * (
            ~gradients_away / rates.down + ~values_away * (2 - self._has_master) / rates.up
        )
        self._by_cpu = (self._state > 0) * (touched / rates.cpu_update + bounced)
        streamed = self._by_state(0.0, self._streamed * (self._state > 0))
        by_cpu = self._by_state(0.0, self._by_cpu)
        shared = streamed * by_cpu / np.maximum(streamed + by_cpu, 1e-30)
        self._update = shared + self._by_state(
            moved / rates.both_ways, moved / rates.both_ways * (self._state == 0)
        )
        self._kernel_seconds = touched.sum() / rates.device_update

    def _tasks(self, compute_seconds: float) -> list[Task]:
        prefetched = self._traffic * np.array([0, 1])[:, None, None]
        idle = np.clip(_FORWARD_SHARE * compute_seconds - self._forward_copies, 0, self._update)
        exposed = self._traffic - prefetched + self._latency + self._reads + self._kernel_seconds
        return [
            Task(idle),
            Task(self._update, Stream.TRANSFER),
            Task(compute_seconds - idle, after=[1]),
            Task(prefetched, Stream.TRANSFER),
            Task(exposed, after=[1]),
        ]

    def curve(
        self, device_bytes: int, host_bytes: int, compute_seconds: float, below: ChunkLayout | None = None
    ) -> Iterator[Point[Choice]]:
        """From the fastest that fits. With `below`, nothing may be nearer to the device than it is there."""
        fits = (self.device_bytes <= device_bytes) & self._allowed(host_bytes, below)
        seconds = np.where(fits, total_seconds(self._tasks(compute_seconds), np.maximum), np.inf).ravel()
        order = self._by_size
        so_far = np.minimum.accumulate(np.append(np.inf, seconds[order]))
        for at in order[so_far[1:] < so_far[:-1]][::-1]:
            choice = Choice(self, tuple(map(int, np.unravel_index(at, fits.shape))), compute_seconds)
            yield Point(choice.device_bytes, float(seconds[at]), choice)

    @cached_property
    def _by_size(self) -> Array:
        return np.argsort(self.device_bytes, axis=None, kind="stable")

    def layout_at(self, index: tuple[int, ...]) -> ChunkLayout:
        return ChunkLayout(self.packing, self._places(*index[1:]), int(self._blocks[index[:2]]))

    def timeline_at(self, index: tuple[int, ...], compute_seconds: float) -> Timeline:
        """What is not weights, gradients or optimizer state is the cache, the staging and the rounding."""
        shape, world = self.device_bytes.shape, self._setting.world
        tasks = [
            t._replace(seconds=float(np.broadcast_to(t.seconds, shape)[index]))
            for t in self._tasks(compute_seconds)
        ]
        device, host = Counter[Use](), Counter[Use]()
        for chunk, at in zip(self.packing.chunks, self._places(*index[1:]), strict=True):
            for use, place, size in (
                (Use.WEIGHTS, at.values, chunk.nbytes),
                (Use.GRADIENTS, at.gradients, chunk.nbytes * chunk.kind.has_gradient),
                (Use.OPTIMIZER_STATE, at.state, chunk.size * chunk.kind.state_bytes),
            ):
                if place is not Place.DISK:
                    (host if place is Place.HOST else device)[use] += (
                        size if place is Place.WHOLE else size // world
                    )
            (host if at.state is Place.HOST else device)[Use.OPTIMIZER_STATE] += chunk.own_state_bytes
        device[Use.WORKSPACE] = int(self.device_bytes[index]) - device.total()
        host[Use.WORKSPACE] = int(self.host_bytes[index[1:]]) - host.total()
        return Timeline(tasks).beside(device).beside(host, Memory.HOST)

    def least_device_bytes(self, host_bytes: float, below: ChunkLayout | None = None) -> float:
        return float(np.where(self._allowed(host_bytes, below), self.device_bytes, np.inf).min())

    def least_host_bytes(self, device_bytes: int) -> float:
        fits = (self.device_bytes <= device_bytes) & self._allowed(np.inf, None)
        return float(np.where(fits, self.host_bytes, np.inf).min())

    def _allowed(self, host_bytes: float, below: ChunkLayout | None) -> Array:
        allowed = (self.host_bytes <= host_bytes) & (self.allows_oversize | (self._oversize_bytes == 0))
        if below is None:
            return allowed
        values, gradients, state = np.array(
            [(each.values, each.gradients, each.state) for each in below.places]
        ).T
        is_lower = ((self._values <= values) & (self._gradients <= gradients)).all(-1)
        return (
            allowed
            & is_lower[:, None]
            & (self._by_state(1 * ((state == Place.HOST) & (self._state > 0)), 0) == 0)
        )

    def _places(self, row: int, state_count: int) -> tuple[Places, ...]:
        """Each chunk whose state is on the host goes to whichever of the two would finish it first."""
        places, busy = [], [0.0, 0.0]
        for at in self._order:
            on_host = bool(at >= state_count and self._state[at])
            ends = busy[0] + self._streamed[row, at], busy[1] + self._by_cpu[row, at]
            by_cpu = on_host and bool(ends[1] < ends[0])
            busy[by_cpu] = ends[by_cpu] if on_host else busy[by_cpu]
            state = Place.HOST if on_host else Place.DEVICE
            places.append(
                Places(Place(self._values[row, at]), Place(self._gradients[row, at]), state, by_cpu)
            )
        return tuple(places)
