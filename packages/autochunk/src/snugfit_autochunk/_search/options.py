"""Every loop that ends at one cut, at every chunk size, with its estimated memory and time."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit_autochunk._search.flow import AxisUse, Flows, allows
from snugfit_autochunk._search.pieces import MOST_TRIPS, Pieces, StepCosts, Vector, chunk_sizes
from snugfit_autochunk._search.region import Host, Region
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.streaming import overlapped, stream_groups

_MOST_USES = 12
_TRIP_SECONDS = 2e-6
# A loop of single units gets a loop inside it only if a unit is this large and a quarter of the peak.
_NESTING_BYTES, _NESTING_GAIN, _NESTING_SLOWDOWN = 1 << 14, 32, 8


@dataclass(eq=False)
class LoopOptions:
    """Parallel arrays, an entry for each option."""

    lengths: NDArray[np.int64]
    """Its number of steps."""
    needs: Vector
    """Its peak, less the bytes alive after it. Raised where an exact check finds more."""
    seconds: Vector
    chunks: NDArray[np.int64]
    nested: NDArray[np.bool_]
    streams: NDArray[np.int64]
    """How many groups of its values stay on the host."""
    uses: list[AxisUse]
    checked: NDArray[np.bool_]
    """Whether the need is known not to be too low."""


class _Row(NamedTuple):
    """The options of one region, a chunk size each."""

    length: int
    chunks: NDArray[np.int64]
    needs: Vector
    seconds: Vector
    nested: bool = False
    streams: int = 0


def options_ending(
    schedule: Schedule,
    flows: Flows,
    pieces: Pieces,
    end: int,
    only: Collection[int] | None,
    most_trips: int,
    host_bytes: int,
) -> LoopOptions | None:
    """`only` limits the search to those axes of the last step. A loop may stream up to `host_bytes`."""
    axes = schedule.program.axes(schedule.steps[end - 1].node)
    uses = [AxisUse(number) for number in range(len(axes)) if only is None or number in only]
    rows: list[_Row] = []
    each_use: list[AxisUse] = []
    for use in uses:  # The list grows as coarser loops are found to reach further.
        region = Region(schedule, flows, end, use)
        for row in _Estimate(region, pieces, most_trips, host_bytes).rows():
            rows.append(row)
            each_use += [use] * len(row.chunks)
        for outer, inner in sorted(region.refinements):
            finer = AxisUse(use.axis, use.outer * outer, use.inner * inner)
            divides = outer == 1 or region.extent % (outer * inner) == 0
            if divides and region.extent > outer * inner and allows(axes[use.axis], finer):
                uses += [finer] * (finer not in uses and len(uses) < _MOST_USES)
    if not rows:
        return None
    counts = [len(row.chunks) for row in rows]
    lengths, nested, streams = (
        np.repeat([getattr(row, name) for row in rows], counts) for name in ("length", "nested", "streams")
    )
    needs, seconds, chunks = (
        np.concatenate([getattr(row, name) for row in rows]) for name in ("needs", "seconds", "chunks")
    )
    kept = (
        np.flatnonzero((streams == 0) | _is_unbeaten(lengths, np.where(nested, np.inf, needs), seconds))
        if streams.any()
        else np.arange(len(needs))
    )
    return LoopOptions(
        lengths=lengths[kept],
        needs=np.ceil(needs[kept]),
        seconds=seconds[kept],
        chunks=chunks[kept],
        nested=nested[kept],
        streams=streams[kept],
        uses=[each_use[at] for at in kept.tolist()],
        checked=np.zeros(len(kept), dtype=bool),
    )


def _is_unbeaten(lengths: NDArray[np.int64], needs: Vector, seconds: Vector) -> NDArray[np.bool_]:
    """Whether no option of the same length is both smaller and faster."""
    order, found = np.lexsort((seconds, needs, lengths)), np.zeros(len(needs), dtype=bool)
    for run in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        found[run] = seconds[run] <= np.minimum.accumulate(seconds[run])
    return found


def _finishing_bytes(schedule: Schedule, at: int, state_bytes: int) -> int:
    """A product's total becomes its result, converted if it is wider. Other totals take a step more."""
    result = sum(schedule.sizes[value] for value in schedule.makes[at])
    is_product = schedule.steps[at].facts.cost.flops > 2 * sum(
        schedule.program.value(each.node).numel for each in schedule.steps[at].operands
    )
    return result * (state_bytes != result) if is_product else state_bytes + result


class _Estimate:
    """Follows a region as it grows. Row `r` of a profile is the moment when step `end - 1 - r` runs."""

    def __init__(self, region: Region, pieces: Pieces, most_trips: int, host_bytes: int) -> None:
        self._host_bytes = host_bytes
        self._region, self._pieces, self._schedule = region, pieces, region.schedule
        self._chunks, self._least_chunk = chunk_sizes(region.extent), -(-region.extent // most_trips)
        self._trips = (np.ceil(region.extent / self._chunks) + region.extent / self._chunks) / 2
        self._body = np.zeros((region.end - region.first, len(self._chunks)))
        self._hoisted = np.zeros(region.end - region.first)
        self._trip_seconds = np.full(len(self._chunks), _TRIP_SECONDS)
        self._once_seconds, self._kept, self._finishing = 0.0, 0, 0
        self._readers: dict[int, list[int]] = {}
        self._sliced: dict[int, tuple[set[int], StepCosts]] = {}
        self._overwriting: set[int] = set()

    def rows(self) -> Iterator[_Row]:
        region = self._region
        while True:
            if region.start not in region.looped:
                self._hoist(region.start)
            elif self._loop(region.start):
                if (
                    not self._host_bytes
                    or region.start == region.first
                    or self._schedule.is_waist[region.start]
                ):
                    yield from self._row()
            else:
                return
            if not region.grow():
                return

    def _row_of(self, at: int) -> int:
        return self._region.end - 1 - min(at, self._region.end - 1)

    def _hoist(self, at: int) -> None:
        schedule, region, cost = self._schedule, self._region, self._schedule.steps[at].facts.cost
        self._once_seconds += cost.seconds
        self._hoisted[self._row_of(at)] += cost.temporary_bytes
        for value in schedule.makes[at]:
            kept = value in region.read_in_loop or schedule.dies[value] >= region.end
            self._kept += schedule.sizes[value] * kept
            self._hoisted[0 if kept else self._row_of(schedule.dies[value]) : self._row_of(at) + 1] += (
                schedule.sizes[value]
            )

    def _loop(self, at: int) -> bool:
        schedule, region, row = self._schedule, self._region, self._row_of(at)
        looped = region.looped[at]
        costs = self._costs(at, sliced=True)
        if costs is None:
            return False
        self._body[row] += costs.temporary
        self._trip_seconds += costs.seconds
        trails = zip(schedule.reads[at], looped.flow.trails, strict=True)
        pieces = {value for value, trail in trails if trail and trail.reaches_storage}
        self._sliced[at] = pieces, costs
        for value in pieces:
            self._readers.setdefault(value, []).append(at)
        place = looped.flow.passage.output
        if place is None:
            self._kept += costs.state_bytes
            self._finishing += _finishing_bytes(schedule, at, costs.state_bytes)
            return True
        for value in schedule.makes[at]:
            whole = schedule.program.value(schedule.nodes[value])
            piece = self._pieces.nbytes(whole, place, region.extent, sum(looped.reads_halo))
            self._body[self._row_of(schedule.dies[value]) : row + 1] += piece
            if schedule.dies[value] >= region.end:
                self._trip_seconds += self._pieces.write_seconds(whole, place, region.extent)
            self._feed(value, piece)
        return True

    def _costs(self, at: int, sliced: bool) -> StepCosts | None:
        looped, step = self._region.looped[at], self._schedule.steps[at]
        return self._pieces.costs(step, looped.flow, self._region.extent, sum(looped.reads_halo), sliced)

    def _feed(self, value: int, piece: Vector) -> None:
        """`value` is now made in the loop: its readers get a dense piece, which the last may overwrite."""
        schedule = self._schedule
        for reader in self._readers.get(value, ()):
            waiting, before = self._sliced[reader]
            waiting.discard(value)
            cropped = (
                self._region.looped[schedule.born[value]].reads_halo != self._region.looped[reader].reads_halo
            )
            if not waiting and not cropped and (after := self._costs(reader, sliced=False)) is not None:
                self._body[self._row_of(reader)] += after.temporary - before.temporary
                self._trip_seconds += after.seconds - before.seconds
            last = schedule.dies[value] == reader and reader not in self._overwriting and not cropped
            if last and any(
                schedule.reads[reader][slot] == value for slot in schedule.steps[reader].overwrites
            ):
                self._body[self._row_of(reader)] -= piece
                self._overwriting.add(reader)

    def _row(self) -> Iterator[_Row]:
        schedule, region = self._schedule, self._region
        length, hosts = region.end - region.start, region.hosts()
        fixed = self._kept + sum(schedule.sizes[value] for value in region.results if value not in hosts)
        body, per_trip = self._body[:length].max(axis=0), self._trip_seconds
        for value in (value for value, host in hosts.items() if host.lags):
            whole = schedule.program.value(schedule.nodes[value])
            place = region.looped[schedule.born[value]].flow.passage.output
            assert place is not None
            body = body + self._pieces.nbytes(whole, place, region.extent, 0)
            per_trip = per_trip + self._pieces.write_seconds(whole, place, region.extent)
        offset = schedule.live[region.start] - schedule.live[region.end]
        hoisted = self._hoisted[:length].max()
        needs = np.maximum(fixed + np.maximum(body, self._finishing), hoisted) + offset
        seconds = self._once_seconds + self._trips * per_trip
        # A write may lag by one piece only, so a piece is at least as long as the halo.
        first = bisect_left(self._chunks, max(halo := region.widest_halo, self._least_chunk))
        if first < len(self._chunks):
            yield _Row(length, self._chunks[first:], needs[first:], seconds[first:])
        gain = min(_NESTING_GAIN, MOST_TRIPS // region.extent)
        if gain > 1 and not halo and body[0] >= max(_NESTING_BYTES, fixed / 3):
            need = max(fixed + body[0] / gain, hoisted) + offset
            yield _Row(length, self._chunks[:1], np.array([need]), seconds[:1] * _NESTING_SLOWDOWN, True)
        if self._host_bytes and first < len(self._chunks):
            streamed = self._streamed(hosts, fixed, np.maximum(body, self._finishing), per_trip)
            for count, (in_loop, left_bytes, seconds) in enumerate(streamed, 1):
                needs = np.maximum(in_loop, hoisted) + offset - left_bytes
                yield _Row(length, self._chunks[first:], needs[first:], seconds[first:], streams=count)

    def _streamed(
        self, hosts: Mapping[int, Host], fixed: int, body: Vector, per_trip: Vector
    ) -> Iterator[tuple[Vector, int, Vector]]:
        """With one more group of values on the host each time.

        It gives the loop's own bytes, those of the operands that have left the device, and its seconds.
        """
        room, left_bytes, links = self._host_bytes, 0, [0 * body] * 2
        for group in stream_groups(self._region, hosts):
            for value, each in group.items():
                room -= (size := self._schedule.sizes[value])
                left_bytes += size * each.is_read
                fixed -= size * (not each.is_read and value not in hosts)
                costs = self._pieces.streaming(each, self._region.extent)
                body, per_trip = body + costs.nbytes, per_trip + costs.trip_seconds
                links[each.is_read] = links[each.is_read] + costs.link_seconds
            if room < 0:
                return
            seconds = self._once_seconds + overlapped(self._trips * per_trip, links[0], links[1], self._trips)
            yield fixed + body, left_bytes, seconds
