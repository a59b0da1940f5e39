"""Finds a sharding whose exact peak is within the budget.

The solver's memory is a model. Its answer is lowered and traced, and the solver is asked again with its
budget corrected by the difference. If no plan fits as it is, or the one that does is slow, it is also asked
for plans that keep a share of what autograd saves, and those go to autochunk with what the state leaves.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import fx

from snugfit import BudgetError
from snugfit._sizes import format_size
from snugfit_autoparallel._collectives import Rank
from snugfit_autoparallel._cost_graph import CostGraph
from snugfit_autoparallel._flow import Flow
from snugfit_autoparallel._local import LocalTrace, can_be_fitted
from snugfit_autoparallel._lowering import Program
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._pricing import Pricing
from snugfit_autoparallel._solver import Solution, Solver
from snugfit_autoparallel._strategies import ShardingStrategy, StrategiesConstructor

_KEPT_SHARES = (1.0, 0.4, 0.1)
_MOST_CORRECTIONS, _MARGIN = 3, 0.99
# Running all of the forward pass again costs a third of a step, so a plan slower than this may gain by it.
_WORTH_RECOMPUTING = 1.35


@dataclass(frozen=True)
class Problem:
    flow: Flow
    mesh: Mesh
    budget_bytes: int | None
    state_factors: Mapping[str, float]
    """For each parameter: its optimizer state, as a multiple of itself."""
    idle_bytes: int
    """On each device: the parameters and buffers that the call does not read."""


@dataclass(frozen=True)
class Found:
    program: Program
    local: LocalTrace
    state_bytes: int
    """Parameters, optimizer state, buffers, inputs and results."""
    step_bytes: int
    """The most beside those while the optimizer steps."""
    seconds: float
    gap: float
    room_bytes: int | None = None
    """The budget that the program is fitted into, if it is."""

    @property
    def peak_bytes(self) -> int:
        return self.state_bytes + max(self.local.peak_bytes, self.step_bytes)


class Search:
    def __init__(self, problem: Problem, strategies: StrategiesConstructor) -> None:
        self._problem = problem
        self.strategies = strategies
        self.pricing = Pricing(self.strategies, problem.state_factors)
        self._graphs: dict[float, CostGraph] = {}
        self._lowered: dict[tuple[int, ...], Found] = {}

    def fastest(self) -> Found:
        budget, free = self._problem.budget_bytes, Solver(self._graph(1.0)).solve()
        if budget is None:
            return self.lowered(free)
        found: list[Found] = []
        for share in _KEPT_SHARES:
            found += filter(None, [self._within(budget, share, free)])
            if found and min(each.seconds for each in found) <= _WORTH_RECOMPUTING * free.seconds:
                break
        return min(found, key=lambda each: each.seconds) if found else self._smallest(budget)

    def _graph(self, share: float) -> CostGraph:
        if share not in self._graphs:
            self._graphs[share] = self.pricing.cost_graph(share).simplify_graph()
        return self._graphs[share]

    def _within(self, budget: int, share: float, free: Solution) -> Found | None:
        target = budget - self._problem.idle_bytes
        for _ in range(_MOST_CORRECTIONS):
            try:
                is_ample = share == 1 and free.peak_bytes <= target
                solution = free if is_ample else Solver(self._graph(share), target).solve()
            except BudgetError:
                return None
            if (found := self.lowered(solution)).peak_bytes <= budget:
                return found
            if share < 1:
                with suppress(BudgetError):
                    return self._fitted(found, budget)
                return None
            target = int(solution.peak_bytes * budget / found.peak_bytes * _MARGIN)
        return None

    def _smallest(self, budget: int) -> Found:
        """It does not depend on the budget, so the minimum that a refusal names works."""
        plain = self.lowered(Solver(self._graph(1.0)).smallest())
        if plain.peak_bytes <= budget:
            return plain
        try:
            return self._fitted(self.lowered(Solver(self._graph(_KEPT_SHARES[-1])).smallest()), budget)
        except BudgetError as error:
            minimum = min(error.minimum_bytes or 0, plain.peak_bytes)
        raise BudgetError(
            f"The model does not fit in {format_size(budget)} on each device of a mesh of "
            f"{' × '.join(map(str, self._problem.mesh.shape))}. The smallest device_budget that works is "
            f"{format_size(minimum)} ({minimum:,} bytes), of which {format_size(plain.state_bytes)} are "
            "parameters, optimizer state, buffers, inputs and results.",
            minimum_bytes=minimum,
        )

    def _fitted(self, found: Found, budget: int) -> Found:
        """A `BudgetError` has the smallest budget for this sharding."""
        gains = found.local.peak_bytes > found.step_bytes
        if not gains or not can_be_fitted(found.program, self._problem.mesh.shape):
            if found.peak_bytes <= budget:
                return found
            raise BudgetError("", minimum_bytes=found.peak_bytes)
        local, room = found.local, budget - found.state_bytes
        try:
            fitted = local.fit(room)
            least = local.peak_bytes
        except BudgetError as error:
            least = local.trace.with_overheads(error.minimum_bytes or 0)
        if max(least, found.step_bytes) > room:
            local.fitted = None
            raise BudgetError("", minimum_bytes=found.state_bytes + max(least, found.step_bytes))
        return replace(found, seconds=found.seconds + fitted.seconds - local.trace.seconds, room_bytes=room)

    def lowered(self, solution: Solution) -> Found:
        problem, key = self._problem, tuple(solution.choices)
        if key in self._lowered and self._lowered[key].local.fitted is None:
            return self._lowered[key]
        flow, chosen = problem.flow, self.chosen(solution.choices)
        program = Program(
            flow, chosen, self.pricing.manager, Rank(problem.mesh.shape, (0,) * len(problem.mesh.shape))
        )
        rounded, factors = flow.priced.rounded, problem.state_factors
        sizes = {node: chosen[node].output_bytes for node in flow.inputs}
        state = sum(map(rounded, sizes.values())) + problem.idle_bytes
        # In a loop, the previous step's results are alive until this one's replace them.
        state += sum(rounded(flow.value(node).nbytes) for node in flow.results if flow.learns(node))
        trained = []
        for node, name in flow.parameters.items():
            rows = math.ceil(factor := factors.get(name, 0))
            state += rows * rounded(math.ceil(sizes[node] * factor / max(rows, 1)))
            trained += [rounded(sizes[node])] * flow.learns(node)
        # An update has two temporaries for a weight and one of the last, or on CUDA one for all weights.
        temporary = max(
            2 * max(trained, default=0) + sum(sorted(trained)[-2:-1]),
            sum(trained) * (flow.priced.device.type == "cuda"),
        )
        step = sum(trained) + temporary * bool(factors)
        self._lowered[key] = Found(program, LocalTrace(program), state, step, solution.seconds, solution.gap)
        return self._lowered[key]

    def chosen(self, choices: Sequence[int]) -> dict[fx.Node, ShardingStrategy]:
        vectors = self.strategies.vectors
        return {node: vectors[node][at] for node, at in zip(self._problem.flow.nodes, choices, strict=True)}
