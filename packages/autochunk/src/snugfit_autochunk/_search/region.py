"""Grows a loop backwards from its last step, deciding for each step whether it is looped or hoisted.

A step is looped if all its readers in the region want it in pieces along one axis. Otherwise it is hoisted:
computed whole, before the loop. So every start gives a valid loop, and one walk finds them all.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import fx

from snugfit.internal.sizes import always_divides, divides, followed, in_numbers
from snugfit.plugin import Along, TensorMetadata
from snugfit_autochunk._search.flow import AxisUse, Flow, Flows, Halo, Refinement, added, allows, widest
from snugfit_autochunk._search.schedule import Schedule

Demand = tuple[Along, Halo] | None
"""A value is wanted in pieces, with a halo; or whole."""
_LOOKAHEAD, _NEAR = 24, 8


@dataclass(frozen=True, slots=True)
class Looped:
    flow: Flow
    halo: Halo
    """That of its results."""

    @property
    def reads_halo(self) -> Halo:
        return added(self.halo, self.flow.passage.halo)


@dataclass(frozen=True, slots=True)
class Host:
    """A dead input of the loop, whose memory takes one of the loop's results."""

    value: int
    view: fx.Node
    lags: bool
    """The next piece reads back into this one, so each write waits for one more piece."""


class Region:
    """The steps `start:end` of a schedule, as a loop of `extent` units."""

    def __init__(self, schedule: Schedule, flows: Flows, end: int, use: AxisUse) -> None:
        self.schedule, self._flows, self.end, self.start = schedule, flows, end, end - 1
        flow = flows.using(schedule.steps[end - 1], use)
        size, unit = flow.passage.axis.size, use.outer * use.inner
        self.extent = (size + unit - 1) // unit if type(unit) is int else _whole_units(size, unit)
        self.first = schedule.earliest_start(end)
        self.looped: dict[int, Looped] = {}
        self.results: list[int] = []
        """The values that are made in pieces and needed whole afterwards, but for reductions."""
        self.refinements: set[Refinement] = set()
        self.read_in_loop: dict[int, Demand] = {}
        self._demands: dict[int, Demand] = {}
        self._views: dict[tuple[object, ...], dict[int, fx.Node]] = {}
        self._earliest = end
        self._outers: set[int] = set()
        self._loop(end - 1, flow, (0, 0))

    def grow(self) -> bool:
        """Takes in the step before `start`. False if no loop could gain from starting there or earlier."""
        at, schedule = self.start - 1, self.schedule
        if at < max(self._earliest, self.first) or schedule.steps[at].is_barrier:
            return False
        self.start = at
        demands = [self._demands[value] for value in schedule.makes[at] if value in self._demands]
        if not demands:
            flow, halo = self._as_sibling(at), (0, 0)
        else:
            flow, halo = self._on_demand(at, demands)
        if flow is None:
            self._demands.update(dict.fromkeys(schedule.reads[at]))
        else:
            self._loop(at, flow, halo)
        return True

    def is_looped(self, value: int) -> bool:
        return self.schedule.born[value] in self.looped

    def read_only_in_pieces(self) -> Iterator[tuple[int, tuple[Along, Halo]]]:
        """The values that no step of the region reads whole, or along another axis."""
        return ((v, read) for v, read in self.read_in_loop.items() if read and self._demands[v])

    def _on_demand(self, at: int, demands: list[Demand]) -> tuple[Flow | None, Halo]:
        halo = (0, 0)
        for demand in demands:
            if demand is None or demands[0] is None or demand[0] != demands[0][0]:
                return None, halo
            place, halo = demand[0], widest(halo, demand[1])
        flow = self._flows.producing(self.schedule.steps[at], place)
        if isinstance(flow, Flow):
            return flow, halo
        self.refinements.update(flow)
        return None, halo

    def _as_sibling(self, at: int) -> Flow | None:
        """A step that the loop does not need joins it if it reads the same pieces, as k does beside q."""
        step = self.schedule.steps[at]
        demands = ChainMap(self._demands, self._coming(at))
        for number, axis in enumerate(self.schedule.program.axes(step.node)):
            # A weight's gradient sums over batch and time as one axis, of which the loop may take either.
            for outer in sorted({1, *self._outers}, key=in_numbers):
                if not always_divides(self.extent * outer, axis.size):
                    continue
                use = AxisUse(number, outer, axis.size // (self.extent * outer))
                if allows(axis, use) and self._meets(
                    at, flow := self._flows.using(step, use), demands, [_LOOKAHEAD]
                ):
                    return flow
        return None

    def _coming(self, at: int) -> dict[int, Demand]:
        """What the steps just before `at` will ask for, once the loop has taken them in."""
        schedule, found = self.schedule, dict[int, Demand]()
        for before in range(at - 1, max(at - _NEAR, self.first), -1):
            for demand in filter(
                None, (self._demands.get(v) or found.get(v) for v in schedule.makes[before])
            ):
                if isinstance(flow := self._flows.producing(schedule.steps[before], demand[0]), Flow):
                    pairs = zip(schedule.reads[before], flow.trails, strict=True)
                    found.update((v, (t.places[-1], demand[1])) for v, t in pairs if t and t.reaches_storage)
        return {value: each for value, each in found.items() if schedule.born[value] >= 0}

    def _meets(self, at: int, flow: Flow, demands: Mapping[int, Demand], allowance: list[int]) -> bool | None:
        """True if it leads to pieces that the loop reads, False if it clashes with them, else None."""
        schedule, verdict = self.schedule, None
        for value, trail in zip(schedule.reads[at], flow.trails, strict=True):
            born, place = schedule.born[value], trail.places[-1] if trail and trail.reaches_storage else None
            found = None
            if value in demands:
                demand = demands[value]
                found = None if demand is None else demand[0] == place or (False if born >= 0 else None)
            elif place and born >= self.first and allowance[0] > 0:
                allowance[0] -= 1
                further = self._flows.producing(schedule.steps[born], place)
                found = self._meets(born, further, demands, allowance) if isinstance(further, Flow) else None
            if found is False:
                return False
            verdict = verdict or found
        return verdict

    def _loop(self, at: int, flow: Flow, halo: Halo) -> None:
        schedule = self.schedule
        looped = self.looped[at] = Looped(flow, halo)
        self.refinements.update(flow.refinements)
        if flow.passage.output is not None:
            self.results += [value for value in schedule.makes[at] if schedule.dies[value] >= self.end]
        for value, operand, trail in zip(
            schedule.reads[at], schedule.steps[at].operands, flow.trails, strict=True
        ):
            demand: Demand = None
            if trail is not None and trail.reaches_storage:
                demand = trail.places[-1], added(looped.reads_halo, trail.halo)
                self._outers.update(_blocks(schedule.program.value(operand.storage), trail.places[-1]))
                self._note_views(value, operand.levels, trail.places)
                if schedule.born[value] >= 0:
                    self._earliest = min(self._earliest, schedule.born[value])
            for table in (self._demands, self.read_in_loop):
                table[value] = _joined(table[value], demand) if value in table else demand

    def _note_views(self, value: int, levels: tuple[fx.Node, ...], places: tuple[Along, ...]) -> None:
        schedule = self.schedule
        if schedule.dies[value] < self.end:
            for view, place in zip(levels, places, strict=True):
                self._views.setdefault(_layout(schedule.program.value(view), place), {}).setdefault(
                    value, view
                )

    def hosts(self) -> dict[int, Host]:
        """For each result that has one: an input that every piece has finished reading when it is written."""
        program, found, taken = self.schedule.program, {}, set()
        for result in self.results:
            place = self.looped[self.schedule.born[result]].flow.passage.output
            layout = _layout(program.value(self.schedule.nodes[result]), place)
            for value, view in self._views.get(layout, {}).items():
                read = self.read_in_loop[value]
                if (
                    read is not None
                    and value not in taken
                    and not self.is_looped(value)
                    and program.covers(view)
                ):
                    found[result] = Host(value, view, lags=read[1][0] > 0)
                    taken.add(value)
                    break
        return found

    @property
    def widest_halo(self) -> int:
        return max(sum(read[1]) for read in (*self.read_in_loop.values(), (None, (0, 0))) if read)


def _whole_units(size: int, unit: int) -> int:
    return size // unit if divides(unit, size) else (size + unit - 1) // unit


def _blocks(value: TensorMetadata, place: Along) -> set[int]:
    """How many times the loop's axis would repeat, were it merged with dimensions before it."""
    counts = {place.outer * math.prod(value.shape[first : place.dim]) for first in range(place.dim + 1)}
    return counts - {0}


def _joined(a: Demand, b: Demand) -> Demand:
    return None if a is None or b is None or a[0] != b[0] else (a[0], widest(a[1], b[1]))


def _layout(value: TensorMetadata, place: Along | None) -> tuple[object, ...]:
    strides = tuple([step for size, step in zip(value.shape, value.stride, strict=True) if size > 1])
    return value.shape, strides, value.dtype, value.device, place


def region_at(schedule: Schedule, flows: Flows, start: int, end: int, use: AxisUse) -> Region:
    region = Region(schedule, flows, end, use)
    while region.start > start and region.grow():
        pass
    # With symbols it is shorter where the search's numbers were equal by chance.
    assert region.start == start or followed(), "a loop that was found in one layer must exist in its twin"
    return region
