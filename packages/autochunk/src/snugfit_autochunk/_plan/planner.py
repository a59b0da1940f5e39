"""Selects loops on estimates, checks the selected ones exactly, and selects again until all hold."""

import math
from collections.abc import Callable, Sequence

from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._emit.graph import finish_loop
from snugfit_autochunk._emit.loop import PIECE_REFUSALS, Loop
from snugfit_autochunk._emit.regions import build_region
from snugfit_autochunk._search.checks import Checks
from snugfit_autochunk._search.decisions import Decisions, LoopDecision, LoopEnds, Stretch
from snugfit_autochunk._search.orders import orders_of
from snugfit_autochunk._search.pieces import MOST_TRIPS
from snugfit_autochunk._search.program import Program, Transfer
from snugfit_autochunk._search.select import Catalogue, Hop, Selector
from snugfit_autochunk._search.streaming import streamed_by


class Planner:
    def __init__(
        self,
        catalogue: Catalogue,
        orders: Sequence[Sequence[int]] | None = None,
        structure: LoopEnds | None = None,
        report: Callable[[float], None] | None = None,
        inner: bool = False,
        host_bytes: int = 0,
    ) -> None:
        """By default it chooses among the program's own order and the lazy ones.

        With `host_bytes`, it parks values in what the order's own transfers leave of that.
        """
        self.catalogue, program = catalogue, catalogue.program
        self.device, self._orders = (
            program.facts.device,
            orders or list(map(program.positions, orders_of(program))),
        )
        schedules, self.host_bytes = list(map(catalogue.schedule, self._orders)), host_bytes
        sent = {step.node for step in schedules[0].steps if isinstance(step, Transfer)}
        left = host_bytes - sum(program.value(storage).nbytes for storage in sent)
        self.selector = Selector(catalogue, schedules, structure, report, left)
        self._may_nest = not inner and structure is None
        self._checks = Checks()
        self._minimum: float | None = None

    def fastest(self, budget: float, may_nest: bool = True) -> list[Hop] | None:
        """The fastest path that fits. Loops are nested only where nothing else does."""
        if self._minimum is not None:
            self._checks.forget()
        self.selector.allows_nesting = False
        path = self._checked(budget)
        if path is None and may_nest and self._may_nest and self.minimum() <= budget:
            self.selector.allows_nesting = True
            path = self._checked(budget)
        return path

    def minimum(self) -> float:
        """It does not depend on the budgets that were tried before, so a refusal names one that works."""
        if self._minimum is None:
            self._checks.forget()
            self.selector.allows_nesting = self._may_nest
            while self._checked(least := self.selector.smallest()) is None:
                pass
            self._minimum = least
            self._checks.keep()
        return self._minimum

    def _checked(self, budget: float) -> list[Hop] | None:
        while (path := self.selector.fastest(budget)) is not None:
            # Every loop is checked, so that one more selection corrects them all.
            failed = [edge for edge in path if edge.options and not self._holds(edge, budget)]
            if not failed:
                return path
        return None

    def _holds(self, edge: Hop, budget: float) -> bool:
        live = self.selector.schedules[edge.order].live
        room = budget - live[edge.end] + self.selector.parked_bytes(edge)
        self._checks.correct(edge, room, lambda: self._exact_peak(edge) + live[edge.start] - live[edge.end])
        return self.selector.peak_of(edge) <= budget

    def _exact_peak(self, edge: Hop) -> float:
        """Of the region built alone, beyond what was alive before it."""
        builder, region = Builder(self.catalogue.program), self.selector.region(edge)
        streamed = streamed_by(region, edge.streams)

        def finish(loop: Loop) -> Cost:
            return finish_loop(self.device, self._inside(loop, 0) if edge.nested else None, loop)

        try:
            build_region(builder, region, edge.chunk, finish, streamed)
        except PIECE_REFUSALS:
            return math.inf
        schedule = region.schedule
        made = (value for at in range(edge.start, edge.end) for value in schedule.makes[at])
        kept = [
            schedule.nodes[value]
            for value in made
            if schedule.dies[value] >= edge.end and value not in streamed
        ]
        builder.graph.output(tuple(builder.latest[node] for node in kept))
        away = sum(schedule.sizes[value] for value, each in streamed.items() if each.is_read)
        return analyse(builder.graph, self.device).peak_bytes - away

    def _inside(self, loop: Loop, budget: float) -> Decisions | None:
        """Loops for a body that fit it into `budget`, or else the smallest that it can have."""
        facts = next(loop.trips(self.device))[0]
        if not _has_one_shape(loop, facts):
            return None
        inner = Planner(Catalogue(Program(loop.body, facts)), inner=True)
        inner.selector.most_trips = MOST_TRIPS // len(loop.starts)
        path = inner.fastest(budget) or inner.fastest(inner.minimum())
        assert path is not None
        return inner.decide(path, budget)

    def decide(self, path: list[Hop], budget: float) -> Decisions:
        loops = (
            LoopDecision(e.use, e.chunk, self._nested(e, budget), e.streams) if e.options else None
            for e in path
        )
        stretches = [
            Stretch(e.order, e.start, e.end, loop, self._parked(e))
            for e, loop in zip(path, loops, strict=True)
        ]
        return Decisions(self.catalogue.program.outline, self._orders, stretches)

    def _parked(self, edge: Hop) -> list[int]:
        program, nodes = self.catalogue.program, self.selector.schedules[edge.order].nodes
        return program.positions([program.transfer(nodes[value], False) for value in edge.parked])

    def _nested(self, edge: Hop, budget: float) -> Decisions | None:
        """The edge's peak is that of its smallest body, which may have what the budget leaves besides."""
        found: list[Decisions | None] = []

        def finish(loop: Loop) -> Cost:
            body, least = loop.body, finish_loop(self.device, self._inside(loop, 0), loop)
            loop.body = body
            found.append(self._inside(loop, least.temporary_bytes + budget - self.selector.peak_of(edge)))
            return least

        if edge.nested:
            build_region(Builder(self.catalogue.program), self.selector.region(edge), edge.chunk, finish, {})
        return found[0] if found else None


def _has_one_shape(loop: Loop, facts: GraphFacts) -> bool:
    """An inner loop is planned on one trip, so all trips must be alike."""
    others = [each for each, _ in loop.trips(facts.device)]
    tensors = [node for node, known in facts.nodes.items() if not isinstance(known.value, int)]
    return all(each.nodes[node].value == facts.nodes[node].value for each in others for node in tensors)
