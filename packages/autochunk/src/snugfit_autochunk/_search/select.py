"""Selects the loops: a shortest path through the cuts of the schedules.

    minimise   the sum of the predicted seconds of the edges on a path from the first cut to the last
    such that  every edge's peak is within the budget

An edge is one plain step, or one loop at one chunk size. The bytes alive at a cut do not depend on how the
cut was reached, so the edges are independent and dynamic programming gives the optimum. The smallest budget
is the same program with the largest peak in place of the sum. An edge that needs too much may park idle
values on the host, and a loop may stream its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.internal.memory import Point
from snugfit_autochunk._search.decisions import LoopEnds
from snugfit_autochunk._search.flow import AxisUse, Flows
from snugfit_autochunk._search.options import LoopOptions, options_ending
from snugfit_autochunk._search.parking import Parking
from snugfit_autochunk._search.pieces import MOST_TRIPS, Pieces, Vector
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.region import Region, region_at
from snugfit_autochunk._search.schedule import LONGEST_LOOP, Schedule

_ONE_STEP = np.ones(1, dtype=np.int64)


@dataclass(frozen=True, slots=True)
class Hop:
    order: int
    start: int
    end: int
    options: LoopOptions | None = None
    """None for a plain step."""
    choice: int = 0
    parked: tuple[int, ...] = ()
    """The values that wait on the host meanwhile."""

    @property
    def use(self) -> AxisUse:
        assert self.options is not None
        return self.options.uses[self.choice]

    @property
    def chunk(self) -> int:
        return int(self.options.chunks[self.choice]) if self.options else 0

    @property
    def nested(self) -> bool:
        return bool(self.options and self.options.nested[self.choice])

    @property
    def streams(self) -> int:
        return int(self.options.streams[self.choice]) if self.options else 0


class Catalogue:
    """What searching one program has found, for every selector of that program to use."""

    def __init__(self, program: Program) -> None:
        self.program, self.flows, self.pieces = program, Flows(program), Pieces(program)
        self.families: dict[object, LoopOptions | None] = {}
        self._schedules: dict[tuple[int, ...], Schedule] = {}

    def schedule(self, order: Sequence[int]) -> Schedule:
        if (key := tuple(order)) not in self._schedules:
            self._schedules[key] = Schedule(self.program, list(map(self.program.step_at, order)))
        return self._schedules[key]


class Selector:
    def __init__(
        self,
        catalogue: Catalogue,
        schedules: Sequence[Schedule],
        structure: LoopEnds | None = None,
        report: Callable[[float], None] | None = None,
        parked_bytes: int = 0,
    ) -> None:
        """An edge may park up to `parked_bytes`, and stream as many."""
        self.schedules, self._host_bytes = schedules, max(parked_bytes, 0)
        self._parking = [Parking(each, parked_bytes) if parked_bytes > 0 else None for each in schedules]
        self.can_park = any(self._parking)
        self.allows_nesting = False
        self.most_trips = MOST_TRIPS
        """May be lowered before the first search."""
        self._flows, self._pieces, self._structure = catalogue.flows, catalogue.pieces, structure
        self._report = report
        self._signatures = [schedule.signatures(parked_bytes > 0) for schedule in self.schedules]
        self._families = catalogue.families
        self._options: dict[tuple[int, int], LoopOptions | None] = {}
        numbers: dict[object, int] = {}
        states = [schedule.states() for schedule in self.schedules]
        self._states = [np.array([numbers.setdefault(s, len(numbers)) for s in each]) for each in states]
        self._count = len(numbers)
        cuts = (
            (*state[:2], order, cut)
            for order, each in enumerate(states)
            for cut, state in enumerate(each)
            if cut
        )
        self._cuts = [(order, cut) for *_, order, cut in sorted(cuts)]
        self._last = sorted({int(each[-1]) for each in self._states})
        self._recent_peaks = [_recent_maxima(schedule.peaks) for schedule in self.schedules]

    def region(self, edge: Hop) -> Region:
        return region_at(self.schedules[edge.order], self._flows, edge.start, edge.end, edge.use)

    def peak_of(self, edge: Hop) -> float:
        schedule = self.schedules[edge.order]
        if edge.options is None:
            return schedule.peaks[edge.start] - self.parked_bytes(edge)
        return float(schedule.live[edge.end] + edge.options.needs[edge.choice] - self.parked_bytes(edge))

    def parked_bytes(self, edge: Hop) -> int:
        return sum(self.schedules[edge.order].sizes[value] for value in edge.parked)

    def seconds_of(self, edge: Hop) -> float:
        if edge.options is None:
            return self.schedules[edge.order].steps[edge.start].facts.cost.seconds
        return float(edge.options.seconds[edge.choice])

    def fastest(self, budget: float) -> list[Hop] | None:
        """None if nothing fits."""
        seconds = np.full(self._count, math.inf)
        seconds[0] = 0.0
        via: dict[int, Hop] = {}
        for order, cut, schedule, states in self._visits():
            best, edge = seconds[states[cut]], None
            plain = seconds[states[cut - 1]] + (own := schedule.steps[cut - 1].facts.cost.seconds)
            if (excess := schedule.peaks[cut - 1] - budget) > 0:
                plain += self._shedding(order, cut, _ONE_STEP, np.array([excess]), np.array([own]))[0]
            if plain < best:
                best, edge = plain, Hop(order, cut - 1, cut)
            if options := self._ending(order, cut, budget, budget):
                excesses = options.needs - (budget - schedule.live[cut])
                totals = seconds[states[cut - options.lengths]] + options.seconds
                totals += self._shedding(order, cut, options.lengths, excesses, options.seconds)
                totals = np.where(self.allows_nesting | ~options.nested, totals, math.inf)
                if totals[choice := int(totals.argmin())] < best:
                    start = cut - int(options.lengths[choice])
                    best, edge = totals[choice], Hop(order, start, cut, options, choice)
            if edge is not None:
                seconds[states[cut]], via[int(states[cut])] = best, edge
        state = min(self._last, key=seconds.__getitem__)
        if seconds[state] == math.inf:
            return None
        path = []
        while state:
            path.append(self._with_parked(via[state], budget))
            state = int(self._states[path[-1].order][path[-1].start])
        return path[::-1]

    def _shedding(
        self, order: int, cut: int, lengths: NDArray[np.int64], excess: Vector, seconds: Vector
    ) -> Vector:
        """The seconds that it takes each edge to come within the budget."""
        if parking := self._parking[order]:
            return parking.seconds(cut, lengths, excess, seconds)
        return np.where(excess > 0, math.inf, 0.0)

    def _spare_bytes(self, order: int, cut: int, lengths: NDArray[np.int64] | None = None) -> Any:
        """What can be parked by edges of these lengths, or by the one step before the cut."""
        if not (parking := self._parking[order]):
            return 0
        return (
            parking.spare_bytes(cut, _ONE_STEP)[0] if lengths is None else parking.spare_bytes(cut, lengths)
        )

    def _with_parked(self, edge: Hop, budget: float) -> Hop:
        if not (parking := self._parking[edge.order]):
            return edge
        excess = self.peak_of(edge) - budget
        return replace(edge, parked=parking.parked(edge.end, edge.end - edge.start, excess))

    def curve(self, most_bytes: float, least_bytes: float, ratio: float) -> Iterator[Point[list[Hop]]]:
        """Paths of at most `ratio` times the bytes of the one before, until one is within `least_bytes`."""
        while most_bytes > least_bytes:
            if (path := self.fastest(max(most_bytes * ratio, least_bytes))) is None:
                return
            most_bytes = max(map(self.peak_of, path), default=0)
            yield Point(math.ceil(most_bytes), sum(map(self.seconds_of, path)), path)

    def smallest(self) -> float:
        """The least budget that some path fits. Cuts with much alive are searched only if they must be."""
        floor = self.schedules[0].live[-1]
        ceiling = max(self.schedules[0].peaks, default=0)
        cap = max(2 * floor, ceiling / 64, 1)
        while (found := self._smallest_below(floor, cap)) > cap:
            cap = min(2 * cap, found)
        return found

    def _smallest_below(self, floor: float, cap: float) -> float:
        peaks = np.full(self._count, math.inf)
        peaks[0] = 0.0
        for order, cut, schedule, states in self._visits():
            plain = schedule.peaks[cut - 1] - self._spare_bytes(order, cut)
            best = min(peaks[states[cut]], max(peaks[states[cut - 1]], plain))
            if options := self._ending(order, cut, floor, cap):
                needs = options.needs + (schedule.live[cut] - self._spare_bytes(order, cut, options.lengths))
                needs = np.where(self.allows_nesting | ~options.nested, needs, math.inf)
                best = min(best, np.maximum(peaks[states[cut - options.lengths]], needs).min())
            peaks[states[cut]] = best
        return float(min(peaks[state] for state in self._last))

    def _visits(self) -> Iterator[tuple[int, int, Schedule, NDArray[np.int64]]]:
        for done, (order, cut) in enumerate(self._cuts):
            if self._report is not None:
                self._report(done / len(self._cuts))
            yield order, cut, self.schedules[order], self._states[order]

    def _ending(self, order: int, cut: int, above: float, cap: float) -> LoopOptions | None:
        """The loops that end at a cut with at most `cap` alive, if a step before it needs over `above`."""
        schedule = self.schedules[order]
        movable = parking.movable_bytes[cut] if (parking := self._parking[order]) else 0
        if schedule.live[cut] - movable > cap or self._recent_peaks[order][cut - 1] <= above:
            return None
        if parking and not schedule.is_waist[cut]:  # With the host nearly every cut would be searched.
            return None
        if (order, cut) not in self._options:
            self._options[order, cut] = self._search(order, cut)
        return self._options[order, cut]

    def _search(self, order: int, cut: int) -> LoopOptions | None:
        schedule, only = self.schedules[order], None
        if self._structure is not None and (only := self._structure.get((order, cut))) is None:
            return None
        # If the next step overwrites this one's result, a loop loses nothing by taking that step in too.
        slot = schedule.overwritten(cut) if cut < len(schedule.steps) else None
        if schedule.steps[cut - 1].is_barrier or (slot is not None and _extends(schedule, cut, slot)):
            return None
        first = self.schedules[order].earliest_start(cut)
        key: object = tuple(self._signatures[order][first:cut]), only, self._host_bytes
        if cut - first > LONGEST_LOOP:  # Signatures do not tell such long runs apart.
            key = self.schedules[order], cut, only, self._host_bytes
        if key not in self._families:
            self._families[key] = options_ending(
                schedule, self._flows, self._pieces, cut, only, self.most_trips, self._host_bytes
            )
        return self._families[key]


def _extends(schedule: Schedule, cut: int, slot: int) -> bool:
    step, last = schedule.steps[cut], schedule.steps[cut - 1]
    reduces = last.facts.allocated_bytes * 2 <= max(
        (schedule.sizes[v] for v in schedule.reads[cut - 1]), default=0
    )
    return step.operands[slot].node is last.node and not reduces and len(step.operands) == 1


def _recent_maxima(peaks: Sequence[int]) -> list[int]:
    padded = np.array([0] * (LONGEST_LOOP - 1) + [*peaks, 0])
    maxima: list[int] = np.lib.stride_tricks.sliding_window_view(padded, LONGEST_LOOP).max(axis=1).tolist()
    return maxima
