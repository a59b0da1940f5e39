"""One plan for many sizes: searched in numbers at the largest, built with symbols, and checked at each.

A call whose tensors are nowhere longer than those of a *corner*, a call that has been analysed, takes no more
memory than that, but for a few uneven workspaces, which are priced again. Any other call is analysed, and
becomes a corner.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from torch import fx

from snugfit import BudgetError
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.memory import Memory, Timeline, Use
from snugfit.internal.planning import analyse
from snugfit.internal.ranks import Team
from snugfit.internal.sizes import (
    Extent,
    Shapes,
    SymbolicGraph,
    Symbols,
    Values,
    followed,
    mapped,
    only_numbers,
    with_numbers,
    with_values,
)
from snugfit.plugin import FittedGraph, GraphFacts
from snugfit_autochunk._emit.loop import PIECE_REFUSALS, loops_in
from snugfit_autochunk._emit.piece_size import is_piece_size
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.teams import Search, in_step, largest_of
from snugfit_autochunk._plan.uneven import Need, UnevenNodes
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_MOST_SEARCHES, _RETREAT = 3, 0.97
_MOST_CORNERS, _MOST_REMEMBERED = 64, 1024


def with_symbols(source: SymbolicGraph, fit: Callable[[fx.Graph], FittedGraph]) -> FittedGraph:
    """The plan has symbols of its own, whose values and conditions are not the trace's."""
    symbols = Symbols()
    with symbols.followed():
        for name, value in source.values.items():
            symbols.new(name, value)
        return fit(mapped(source.graph, symbols.adopted))


def searched(
    graph: fx.Graph,
    facts: GraphFacts,
    budget: int | None,
    search: Search,
    team: Team | None = None,
    host_bytes: int = 0,
) -> building.Built | None:
    """What `search` builds, or its decisions built again with the graph's symbols. Raises `BudgetError`."""
    catalogue, search = Catalogue(Program(graph, facts)), in_step(team, search, host_bytes)
    if not followed():
        return building.held_to(search(catalogue, budget), budget)
    with only_numbers():
        plain = with_numbers(graph)
        numbers = Catalogue(Program(plain, analyse(plain, facts.device)))
    limit = budget
    for _ in range(_MOST_SEARCHES):
        with only_numbers():
            found = building.held_to(search(numbers, limit), limit)
        built = found and building.built_from(catalogue, found.decisions)
        if built is None or found is None or limit is None or budget is None:
            return built
        if (excess := largest_of(team, built.facts.peak_bytes - budget)) <= 0:
            return built
        # A loop that must suit every size may need a wider halo, or one buffer more.
        limit = max(int(largest_of(team, found.facts.peak_bytes) * _RETREAT) - excess, 1)
    assert built is not None and budget is not None
    building.held_to(built, budget)
    raise BudgetError("Another rank's plan is too large.", minimum_bytes=budget + excess)


class _Corner(NamedTuple):
    values: Values
    extent: Extent
    peak_bytes: int
    uneven: Sequence[tuple[Need, int]]
    """For each kind of uneven node: what it takes, and the highest peak while one runs."""


class SizedPlan:
    """Made while its symbols are followed, and before its graph gets nodes that analysis does not know."""

    def __init__(
        self,
        built: building.Built,
        symbols: Symbols,
        budget: int | None,
        beside: Callable[[], int],
        host_bytes: int = 0,
    ) -> None:
        """`beside` gives what is alive throughout, at the present sizes. `budget` includes that."""
        self._graph, self._device, self._beside = mapped(built.graph, lambda x: x), built.facts.device, beside
        self._conditions, self._uneven = symbols.conditions(), UnevenNodes(self._graph, built.facts)
        self.guesses, self._host_bytes = self._conditions.late, host_bytes
        self._shapes = Shapes(known.value for known in built.catalogue.program.facts.nodes.values())
        self._pieces = {loop.piece_size for _, loop in loops_in(self._graph) if loop.piece_size}
        self._names = [name for name in symbols.values if not is_piece_size(name)]
        self._top = self._corner(dict(symbols.values), built.facts)
        self._most_bytes, self._grows = budget or self._top.peak_bytes, budget is not None
        self._corners = deque[_Corner](maxlen=_MOST_CORNERS)
        self._bound, self._lock = lru_cache(_MOST_REMEMBERED)(self._worked_out), threading.RLock()

    def bound(self, values: Values) -> tuple[Values, int] | None:
        return self._bound(tuple(values[name] for name in self._names))

    def _worked_out(self, numbers: tuple[int, ...]) -> tuple[Values, int] | None:
        values = {**self._top.values, **dict(zip(self._names, numbers, strict=True))}
        if not self._conditions.hold_at(values):
            return None
        extent = self._shapes.at(values)
        corner = next((each for each in (self._top, *self._corners) if extent.is_within(each.extent)), None)
        with self._lock:
            for grows in dict.fromkeys((self._grows, False)):
                with suppress(*PIECE_REFUSALS):
                    chosen = self._with_pieces(values, (corner or self._top).values, grows)
                    if (peak := self._peak(chosen, corner)) <= self._most_bytes:
                        return chosen, peak
        return None

    def _peak(self, values: Values, corner: _Corner | None) -> int:
        if corner is not None:
            with with_values(values):
                pairs = list(zip(self._uneven.needs(), corner.uneven, strict=True))
            peaks = (peak + now.temporary_bytes - then.temporary_bytes for now, (then, peak) in pairs)
            more = sum(max(now.lasting_bytes - then.lasting_bytes, 0) for now, (then, _) in pairs)
            if (bound := max([corner.peak_bytes, *peaks]) + more) <= self._most_bytes:
                return bound
        made = self._corner(values, self.facts_at(values)[0])
        self._corners.extend([made] * (corner is None and made.peak_bytes <= self._most_bytes))
        return made.peak_bytes

    def _corner(self, values: Values, facts: GraphFacts) -> _Corner:
        with with_values(values):
            beside, needs = self._beside(), self._uneven.needs()
        uneven = [(need, peak + beside) for need, peak in zip(needs, self._uneven.peaks(facts), strict=True)]
        if self._host_bytes and Timeline.of_graph(facts).peak_bytes(memory=Memory.HOST) > self._host_bytes:
            raise ValueError("At these sizes the plan keeps too much on the host.")
        return _Corner(values, self._shapes.at(values), facts.peak_bytes + beside, uneven)

    def _with_pieces(self, values: Values, known: Values, grows: bool) -> Values:
        sizes = {each.name: each.at(values, known) for each in self._pieces}
        changed = {**values, **{name: n if grows else min(n, known[name]) for name, n in sizes.items()}}
        if self._conditions.hold_at(changed):
            return changed
        return {**values, **{name: known[name] for name in sizes}}

    def facts_at(self, values: Values) -> tuple[GraphFacts, Timeline]:
        with self._lock, with_values(values):
            for node, loop in loops_in(self._graph):
                NodeInfo(node).cost = loop.cost(self._device)
            facts = analyse(self._graph, self._device)
            return facts, Timeline.of_graph(facts).beside({Use.WORKSPACE: self._beside()})


class SizedGraph(NamedTuple):
    """Implements `snugfit.internal.sizes.AtSizes`."""

    fitted: FittedGraph
    plan: SizedPlan

    @property
    def guesses(self) -> Sequence[str]:
        return self.plan.guesses

    def bound(self, values: Values) -> tuple[Values, int] | None:
        return self.plan.bound(values)

    def exactly(self, values: Values) -> FittedGraph:
        facts, timeline = self.plan.facts_at(values)
        with with_values(values):
            loops = list(building.summaries(facts, timeline))
        code = self.fitted.listing or self.fitted.module.code
        return replace(
            self.fitted,
            peak_bytes=timeline.peak_bytes(),
            host_bytes=timeline.peak_bytes(memory=Memory.HOST),
            seconds=timeline.seconds,
            loops=loops,
            timeline=timeline.steps(),
            account=timeline,
            forward_seconds=timeline.forward_seconds,
            listing=f"# In this call, {', '.join(f'{k} = {v}' for k, v in values.items())}.\n{code}",
        )
