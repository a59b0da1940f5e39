"""Finds the fastest plan of a cost graph that fits a memory budget.

The integer program has a binary x[v, i] for choice i of vertex v, a continuous flow y[e, i, j] >= 0 for
each pair of edge e = (u, v), and the peak z. Forbidden choices and pairs have no variable.

    minimise    sum seconds[v, i] x[v, i] + sum seconds[e, i, j] y[e, i, j]      (or z, for the least peak)
    subject to  sum_i x[v, i] = 1                                                `_one_choice_a_vertex`
                sum_j y[e, i, j] = x[u, i],  sum_i y[e, i, j] = x[v, j]          `_flows_match_choices`
                sum bytes[t, v, i] x[v, i] + sum bytes[t, e, i, j] y[e, i, j] <= z   `_memory_within_peak`
                z <= budget                                                      `_peak_within_budget`

The methods are those of `_program.Program`. A time step t gets its row once some plan peaks there, and
every plan's peak is checked in integers. A plan that passed only by HiGHS's tolerance is cut off by
`_smaller_somewhere_than`.

HiGHS sees little of this program. `_relaxation` gives each variable a floor, below which no plan that
takes it can be. The program is solved over the variables of the lowest floors, and widened until those
left out cannot improve on the best plan. A budget that does not bind needs no program at all.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from snugfit import BudgetError
from snugfit.internal.text import format_size
from snugfit_autoparallel._solver.cost_graph import CostGraph
from snugfit_autoparallel._solver.elimination import Elimination
from snugfit_autoparallel._solver.integer_program import Effort, IntegerProgram
from snugfit_autoparallel._solver.relaxation import Relaxation, relax
from snugfit_autoparallel._solver.variables import Assignment, Variables

# Graphs of up to this many variables are solved exactly, and larger ones to within the gap.
_EXACT_VARIABLES = 2_000
_ACCEPTED_GAP = 1e-3
_EXACT_RETRIES = 50
_ROUNDING = 1e-9
# Each program has this many times the variables of the one before, starting from those of one plan.
_WIDENING = 3
# The search for the least peak is limited by work and not by time, so that the minimum which one call
# reports is found again by the next.
_PEAK_NODE_LIMIT = 200
_PEAK_VARIABLE_LIMIT = 10_000
_NO_BUDGET = 2**62


@dataclass(frozen=True)
class Solution:
    """A plan of the original graph. No plan of the graph solved is faster by more than the share `gap`."""

    choices: list[int]
    seconds: float
    peak_bytes: int
    gap: float


class Solver:
    """Solves `cost_graph` as it is given, and answers in the choices of the graph it was simplified from.

    The time limit is on the search for faster plans, which starts once there is one that fits.
    """

    def __init__(
        self, cost_graph: CostGraph, memory_budget: int | None = None, time_limit_seconds: float = 10.0
    ) -> None:
        if not time_limit_seconds >= 0:
            raise ValueError(f"time_limit_seconds must be 0 or more; got {time_limit_seconds}")
        self.cost_graph = cost_graph
        self.memory_budget = memory_budget
        self.time_limit_seconds = time_limit_seconds

    def solve(self, *known: Sequence[int]) -> Solution:
        """The fastest plan that fits, never slower than one of the original graph's `known` plans that does.

        Raises BudgetError if nothing fits. Its `minimum_bytes` works, given the same known plans.
        """
        budget = _NO_BUDGET if self.memory_budget is None else self.memory_budget
        plans, bound = [list(choices) for choices in known], math.inf
        if self.cost_graph.vertices:
            search = self._search
            plan, bound = search.fastest(budget, self.time_limit_seconds)
            plans.insert(0, search.graph.expand(plan.choices))
        solutions = [self._solution(choices, bound) for choices in plans or [[]]]
        allowed = [solution for solution in solutions if math.isfinite(solution.seconds)]
        if fitting := [solution for solution in allowed if solution.peak_bytes <= budget]:
            return min(fitting, key=lambda solution: (solution.seconds, solution.peak_bytes))
        minimum = min(solution.peak_bytes for solution in allowed)
        raise BudgetError(
            f"No sharding plan fits in {format_size(budget)} a device: the smallest needs "
            f"{format_size(minimum)} ({minimum} bytes). Raise the budget, add devices or shrink the batch.",
            minimum_bytes=minimum,
        )

    def smallest(self) -> Solution:
        """The plan of least peak, whatever the budget, and the fastest of those."""
        if not self.cost_graph.vertices:
            return self._solution([], 0.0)
        search = self._search
        plan, bound = search.fastest(search.shrink().peak_bytes, self.time_limit_seconds)
        return self._solution(search.graph.expand(plan.choices), bound)

    @cached_property
    def _search(self) -> _Search:
        for graph in dict.fromkeys([self.cost_graph, self.cost_graph.original]):  # Tying can forbid all.
            search = _Search(graph)
            if search.has_plan():
                return search
        raise ValueError("every plan of the cost graph takes a forbidden choice or pair")

    def _solution(self, choices: Sequence[int], bound: float) -> Solution:
        original = self.cost_graph.original
        seconds = original.seconds(choices)
        gap = 1 - max(bound, 0.0) / seconds if seconds else 0.0
        plain = [int(choice) for choice in choices]
        return Solution(plain, seconds, original.peak_bytes(choices), gap if gap > 2 * _ROUNDING else 0.0)


class _Search:
    """Searches one graph, in its own choices."""

    def __init__(self, graph: CostGraph) -> None:
        self.graph = graph
        self._variables = Variables(graph)
        self._elimination = Elimination(self._variables)
        self._is_exact = len(self._variables.seconds) <= _EXACT_VARIABLES
        self._gap = 0.0 if self._is_exact else _ACCEPTED_GAP
        self._retries = _EXACT_RETRIES if self._is_exact else 0
        self._least_peak: Assignment | None = None

    @cached_property
    def _first_plan(self) -> Assignment | None:
        """Any plan that is allowed."""
        variables = self._variables
        minimum = self._elimination.minimise(variables.seconds)
        if math.isinf(minimum.value):
            return None
        plan = variables.plan(minimum.choices)
        if math.isfinite(plan.seconds):
            return plan
        program = IntegerProgram(variables, np.isfinite(variables.seconds), set(), _NO_BUDGET)
        return program.minimise(False, minimum.value, Effort(gap=1.0, retries=0))[0]

    def has_plan(self) -> bool:
        return self._first_plan is not None

    def shrink(self, enough_bytes: int = 0) -> Assignment:
        """A plan whose peak is within `enough_bytes`, or else the plan of least peak."""
        plan = self._least_peak or self._first_plan
        assert plan is not None
        if plan is self._least_peak or plan.peak_bytes <= enough_bytes:
            return plan
        relaxation = relax(self._variables, self._elimination, None, [plan], enough=enough_bytes)
        plan = min(relaxation.plans, key=lambda plan: plan.peak_bytes)
        if plan.peak_bytes <= enough_bytes:
            return plan
        effort = Effort(self._gap, self._retries, node_limit=None if self._is_exact else _PEAK_NODE_LIMIT)
        # HiGHS cannot tell peaks a few bytes apart, so the exact minimum is where nothing smaller fits.
        while plan.peak_bytes - 1 >= max(relaxation.bound * (1 - _ROUNDING), 0):
            smaller, _ = self._improve(plan, relaxation, plan.peak_bytes - 1, effort, is_peak=True)
            is_done, plan = smaller is plan or not self._is_exact, smaller
            if is_done:
                break
        self._least_peak = plan
        return plan

    def fastest(self, budget: int, time_limit_seconds: float) -> tuple[Assignment, float]:
        """The fastest plan that fits and a lower bound on its seconds, or else the plan of least peak."""
        start = self.shrink(budget)
        if start.peak_bytes > budget:
            return start, math.inf
        deadline = time.monotonic() + time_limit_seconds
        relaxation = relax(self._variables, self._elimination, budget, [start], deadline)
        best = min((plan for plan in relaxation.plans if plan.peak_bytes <= budget), key=lambda p: p.seconds)
        effort = Effort(self._gap, self._retries, deadline)
        return self._improve(best, relaxation, budget, effort, is_peak=False)

    def _improve(
        self, best: Assignment, relaxation: Relaxation, budget: int, effort: Effort, *, is_peak: bool
    ) -> tuple[Assignment, float]:
        """Solves ever wider programs; returns the best plan and a lower bound on its seconds or peak."""

        def value(plan: Assignment) -> float:
            return plan.peak_bytes if is_peak else plan.seconds

        floors, bound = relaxation.floors, relaxation.bound
        ranked = np.sort(floors)
        steps = {step for plan in relaxation.plans for step in plan.steps_over(bound if is_peak else budget)}
        count = len(best.taken)
        while time.monotonic() < effort.deadline:
            # A plan counts as better only below this.
            target = value(best) * (1 - effort.gap)
            target += target * _ROUNDING - 1 if is_peak else -target * _ROUNDING
            if bound >= target:
                break
            count = len(ranked) if self._is_exact else count * _WIDENING
            ceiling = min(ranked[min(count, len(ranked)) - 1], target)
            allowed = floors <= ceiling + value(best) * _ROUNDING
            allowed[best.taken] = True
            if is_peak and allowed.sum() > _PEAK_VARIABLE_LIMIT:
                break
            program = IntegerProgram(self._variables, allowed, steps, budget)
            plan, inside = program.minimise(is_peak, value(best), effort)
            if plan is not None and value(plan) < value(best):
                best = plan
            outside = float(floors[~allowed].min(initial=math.inf))
            bound = max(bound, min(inside, outside))
            if ceiling >= target or count >= len(ranked):
                break
        return best, bound
