"""Selects loops on estimates, checks the selected ones exactly, and selects again until all hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import fx

from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._emit.in_place import overwrite_dead_operands
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._emit.regions import build_region
from snugfit_autochunk._hooks import analyse
from snugfit_autochunk._search.checks import Checks
from snugfit_autochunk._search.orders import orders_of
from snugfit_autochunk._search.pieces import MOST_TRIPS
from snugfit_autochunk._search.program import Operation, Program
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.select import Catalogue, Edge, Selector, Structure


class Planner:
    def __init__(
        self,
        catalogue: Catalogue,
        orders: Sequence[Sequence[Operation]] | None = None,
        structure: Structure | None = None,
        report: Callable[[float], None] | None = None,
        inner: bool = False,
    ) -> None:
        """By default it chooses among the program's own order and the lazy ones."""
        program = self._program = catalogue.program
        self.device = program.facts.device
        schedules = [Schedule(program, order) for order in orders or orders_of(program)]
        self.selector = Selector(catalogue, schedules, structure, report)
        self._may_nest = not inner and structure is None
        self._checks = Checks()
        self._minimum: float | None = None

    def fastest(self, budget: float) -> list[Edge] | None:
        """The fastest path that fits. Loops are nested only where nothing else does."""
        if self._minimum is not None:
            self._checks.forget()
        self.selector.allows_nesting = False
        path = self._checked(budget)
        if path is None and self._may_nest and self.minimum() <= budget:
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

    def _checked(self, budget: float) -> list[Edge] | None:
        while (path := self.selector.fastest(budget)) is not None:
            # Every loop is checked, so that one more selection corrects them all.
            failed = [edge for edge in path if edge.options and not self._holds(edge, budget)]
            if not failed:
                return path
        return None

    def _holds(self, edge: Edge, budget: float) -> bool:
        live = self.selector.schedules[edge.order].live
        self._checks.correct(
            edge, budget - live[edge.end], lambda: self._exact_peak(edge) + live[edge.start] - live[edge.end]
        )
        return self.selector.peak_of(edge) <= budget

    def _exact_peak(self, edge: Edge) -> float:
        """Of the region built alone, beyond what was alive before it."""
        builder, region = Builder(self._program), self.selector.region(edge)
        try:
            build_region(
                builder, region, edge.chunk, lambda loop: self._finish(loop, 0 if edge.nested else None)
            )
        except (RuntimeError, ValueError, IndexError):
            # An operator refuses some piece, as one may that is shorter than its window.
            return math.inf
        schedule = region.schedule
        made = (value for at in range(edge.start, edge.end) for value in schedule.makes[at])
        kept = [schedule.nodes[value] for value in made if schedule.dies[value] >= edge.end]
        builder.graph.output(tuple(builder.latest[node] for node in kept))
        return analyse(builder.graph, self.device).peak_bytes

    def _finish(self, loop: Loop, room: float | None) -> Cost:
        """With `room`, the body gets loops of its own that fit it, or the smallest that it can have."""
        facts = next(loop.trips(self.device))[0]
        if room is not None and _has_one_shape(loop, facts):
            inner = Planner(Catalogue(Program(loop.body, facts)), inner=True)
            inner.selector.most_trips = MOST_TRIPS // len(loop.starts)
            path = inner.fastest(room) or inner.fastest(inner.minimum())
            assert path is not None
            loop.body = inner.build(path, room)
        else:
            overwrite_dead_operands(loop.body, facts)
        return loop.cost(self.device)

    def build(self, path: list[Edge], budget: float) -> fx.Graph:
        builder = Builder(self._program)
        for node in self._program.graph.find_nodes(op="placeholder"):
            builder.current(node)
        for edge in path:
            if edge.options is None:
                builder.latest.update(builder.run(self.selector.schedules[edge.order].steps[edge.start]))
                continue
            spare = budget - self.selector.peak_of(edge)

            def finish(loop: Loop, edge: Edge = edge, spare: float = spare) -> Cost:
                if not edge.nested:
                    return self._finish(loop, None)
                original = loop.body
                least = self._finish(loop, 0).temporary_bytes
                loop.body = original
                return self._finish(loop, least + spare)

            build_region(builder, self.selector.region(edge), edge.chunk, finish)
        graph = builder.finish()
        overwrite_dead_operands(graph, analyse(graph, self.device))
        return graph


def _has_one_shape(loop: Loop, facts: GraphFacts) -> bool:
    """An inner loop is planned on one trip, so all trips must be alike."""
    others = [each for each, _ in loop.trips(facts.device)]
    tensors = [node for node, known in facts.nodes.items() if not isinstance(known.value, int)]
    return all(each.nodes[node].value == facts.nodes[node].value for each in others for node in tensors)
