"""Finds a sharding whose exact peak is within the budget.

The solver's memory is a model. Its answer is lowered and traced, and the solver is asked again with its
budget corrected by the difference. If no plan fits as it is, or the one that does is slow, sharding is
combined with rematerialisation. Each point on that lever's curve is a share of the activations to keep, at a
price in time. The solver is asked for that share, and its answer is fitted into what the state leaves. Where
even that is too large, the fastest sharding and the leanest are each chunked.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from torch import fx

from snugfit import BudgetError
from snugfit.internal.memory import Curve, Point, Timeline, Use, combined, with_update
from snugfit.internal.text import format_size
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.local import Fitting, LocalTrace, can_be_fitted
from snugfit_autoparallel._lower.program import Fetch, RankProgram
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._solver.cost_graph import CostGraph
from snugfit_autoparallel._solver.solver import Solution, Solver
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._strategies.flow import DataFlow
from snugfit_autoparallel._strategies.pricing import Pricing
from snugfit_autoparallel._strategies.strategies import ShardingStrategy, Strategies, local_bytes

# A solve takes seconds, so the shares lie far apart. To ask the graph for its own curve takes longer still.
_KEPT_SHARES = (0.4, 0.1)
_MOST_CORRECTIONS, _MARGIN = 3, 0.99
# Running all of the forward pass again costs a third of a step, so a plan slower than this may gain by it.
_FORWARD_SHARE, _WORTH_RECOMPUTING, _WORTH_SOLVING = 1 / 3, 1.35, 0.05
# What all of the memory is worth to a plan that recomputes, as a share of a step. It took ResNet-50's from
# 4.22 s to 4.07. Ten times as much only added collectives.
_BYTE_PRICE = 1 / 30


@dataclass(frozen=True)
class ShardingProblem:
    flow: DataFlow
    mesh: Mesh
    budget_bytes: int | None
    state_factors: Mapping[str, float]
    """For each parameter: its optimizer state, as a multiple of itself."""
    idle_bytes: int
    """On each device: the parameters and buffers that the call does not read, and whatever else is there."""
    pinned: Mapping[str, ShardingSpec]
    gathers: bool = True
    """The results are made whole."""
    fetches: Mapping[str, Fetch] = field(default_factory=dict)
    fitting: Fitting = field(default_factory=Fitting)
    always_fits: bool = False
    """Even a program that fits as it is gets a plan, in which its collectives overlap with its work."""
    with_gradients: Collection[str] = ()
    """The parameters whose gradients exist, and are among the idle bytes."""
    has_temporaries: bool = False
    """In the optimizer's step."""
    groups: tuple[str, ...] = ()
    """The first rank's, if it exists. The plan that is tried here is then stored for it."""
    advice: str = ""
    """It ends a refusal."""

    def stored_bytes(self, name: str) -> int:
        stored = self.fetches[name].stored
        return stored.nbytes * (stored.device == self.flow.device)

    def refusal(self, minimum: int, details: str) -> BudgetError:
        return BudgetError(
            f"The model does not fit in {format_size(self.budget_bytes or 0)} on each device of a mesh of "
            f"{' × '.join(map(str, self.mesh.shape))}. The smallest device_budget that works is "
            f"{format_size(minimum)} ({minimum:,} bytes). {details}{self.advice}",
            minimum_bytes=minimum,
        )


@dataclass(frozen=True)
class Found:
    program: RankProgram
    local: LocalTrace
    resident: Mapping[Use, int]
    """Parameters, optimizer state, buffers, inputs and results."""
    gradients: Sequence[int]
    """The bytes of each trained parameter's."""
    has_temporaries: bool
    """In the optimizer's step."""
    seconds: float
    gap: float
    budget_bytes: int | None = None
    """The budget that the program is fitted into, if it is."""

    def with_call(self, call: Timeline) -> Timeline:
        """A device's whole step."""
        step = with_update(call, self.gradients, self.local.trace.device, self.has_temporaries)
        return step.beside(self.resident)

    @property
    def peak_bytes(self) -> int:
        return self.with_call(self.local.timeline).peak_bytes()

    @property
    def state_bytes(self) -> int:
        return sum(self.resident.values())


class Search:
    def __init__(self, problem: ShardingProblem, strategies: Strategies) -> None:
        self._problem = problem
        self.strategies = strategies
        self.pricing = Pricing(
            strategies,
            problem.state_factors,
            {x: problem.stored_bytes(x) for x in problem.fetches},
            problem.gathers,
        )
        self._graphs: dict[float, CostGraph] = {}
        self._lowered: dict[tuple[int, ...], Found] = {}

    def fastest(self) -> Found:
        found, budget = self._fastest(), self._problem.budget_bytes
        if (
            self._problem.always_fits
            and budget
            and found.budget_bytes is None
            and can_be_fitted(found.program)
        ):
            return replace(found, budget_bytes=budget - found.state_bytes)
        return found

    def _fastest(self) -> Found:
        budget, free = self._problem.budget_bytes, self._free
        if budget is None:
            return self.lowered(free)
        given = partial(self._shardings, budget)
        best = given(Point(budget, 0.0, 1.0)).within(budget)
        if self._problem.flow.trains and (best is None or best.seconds > _WORTH_RECOMPUTING * free.seconds):
            kept = (Point(0, (1 - share) * _FORWARD_SHARE * free.seconds, share) for share in _KEPT_SHARES)
            best = combined(Curve(kept), given, budget, _WORTH_SOLVING * free.seconds, best)
        return self._chunked(budget) if best is None or best.choice is None else best.choice

    def _graph(self, share: float) -> CostGraph:
        """For a plan that keeps this share of its activations. If it recomputes, memory has a price."""
        if share not in self._graphs:
            price = _BYTE_PRICE * self._free.seconds / max(self._free.peak_bytes, 1) if share < 1 else 0.0
            self._graphs[share] = self.pricing.cost_graph(share, price).simplify_graph()
        return self._graphs[share]

    @cached_property
    def _free(self) -> Solution:
        """The fastest sharding, whatever its memory."""
        return Solver(self._graph(1.0)).solve()

    def _timed(self, solution: Solution) -> Solution:
        """Without the prices that only guided the solver."""
        return replace(solution, seconds=self._graph(1.0).original.seconds(solution.choices))

    def _shardings(self, budget: int, kept: Point[float]) -> Curve[Found | None]:
        """The solver's answers for ever smaller targets. The first point is only a bound on their time."""
        free = self._free

        def points() -> Iterator[Point[Found | None]]:
            yield Point(budget + 1, free.seconds + kept.seconds, None)
            share, target = kept.choice, budget - self._problem.idle_bytes
            with suppress(BudgetError):
                for _ in range(_MOST_CORRECTIONS):
                    is_ample = share == 1 and free.peak_bytes <= target
                    solution = free if is_ample else self._timed(Solver(self._graph(share), target).solve())
                    found = self.lowered(solution)
                    found = self._fitted(found, budget) if share < 1 and found.peak_bytes > budget else found
                    yield Point(found.peak_bytes, found.seconds, found)
                    target = int(solution.peak_bytes * budget / found.peak_bytes * _MARGIN)

        return Curve(points())

    def _chunked(self, budget: int) -> Found:
        """Its candidates do not depend on the budget, so the minimum that a refusal names works."""
        minimums, fitting = [], []
        lean = self._timed(Solver(self.pricing.lean_graph().simplify_graph()).solve())
        for solution in {tuple(each.choices): each for each in (self._free, lean)}.values():
            try:
                fitting.append(self._fitted(self.lowered(solution), budget))
            except BudgetError as error:
                minimums.append(error.minimum_bytes or 0)
            if fitting and fitting[0].seconds <= lean.seconds:
                break
        if fitting:
            return min(fitting, key=lambda each: each.seconds)
        if (plain := self.lowered(Solver(self._graph(1.0)).smallest())).peak_bytes <= budget:
            return plain
        state = format_size(self.lowered(lean).state_bytes)
        details = f"Of that, {state} are parameters, optimizer state, buffers, inputs and results."
        raise self._problem.refusal(min(*minimums, plain.peak_bytes), details)

    def _fitted(self, found: Found, budget: int) -> Found:
        """A `BudgetError` has the smallest budget for this sharding."""
        local, least = found.local, found.peak_bytes
        floor, for_call = found.with_call(Timeline()).peak_bytes(), budget - found.state_bytes
        if least > floor and can_be_fitted(found.program):
            try:
                fitted = local.fit(for_call, self._problem.fitting)
                if (least := found.peak_bytes) <= budget:
                    return replace(
                        found,
                        seconds=found.seconds + fitted.seconds - local.trace.seconds,
                        budget_bytes=for_call,
                    )
            except BudgetError as error:
                least = max(floor, found.state_bytes + local.trace.with_overheads(error.minimum_bytes or 0))
            local.fitted = None
        if least > budget:
            raise BudgetError("", minimum_bytes=least)
        return found

    def lowered(self, solution: Solution) -> Found:
        problem, key = self._problem, tuple(solution.choices)
        if key in self._lowered and self._lowered[key].local.fitted is None:
            return self._lowered[key]
        flow, chosen = problem.flow, self.chosen(solution.choices)
        first = Rank(problem.mesh.shape, (0,) * len(problem.mesh.shape), problem.groups, problem.mesh)
        program = RankProgram(flow, chosen, self.pricing.manager, first, problem.gathers, problem.fetches)
        rounded, factors = flow.priced.rounded, problem.state_factors
        sizes = {node: chosen[node].output_bytes for node in flow.inputs}
        sizes |= {
            node: problem.stored_bytes(name)
            for node, name in flow.parameters.items()
            if name in problem.fetches
        }
        weights = sum(rounded(sizes[node]) for node in flow.parameters)
        # In a loop, the previous step's results are alive until this one's replace them.
        ends = zip(flow.results, program.result_specs, strict=True)
        results = sum(
            rounded(local_bytes(flow.value(x), spec, problem.mesh)) for x, spec in ends if flow.learns(x)
        )
        resident = {
            Use.WEIGHTS: weights + problem.idle_bytes,
            Use.INPUTS: sum(map(rounded, sizes.values())) - weights + results,
            Use.OPTIMIZER_STATE: 0,
        }
        for node, name in flow.parameters.items():
            rows = math.ceil(factor := factors.get(name, 0))
            resident[Use.OPTIMIZER_STATE] += rows * rounded(math.ceil(sizes[node] * factor / max(rows, 1)))
        trained = {name: rounded(sizes[node]) for node, name in flow.parameters.items() if flow.learns(node)}
        gradients = [
            trained[name]
            for name in factors or trained
            if name in trained and name not in problem.with_gradients
        ]
        self._lowered[key] = Found(
            program,
            LocalTrace(program, problem.with_gradients),
            resident,
            gradients,
            problem.has_temporaries,
            solution.seconds,
            solution.gap,
        )
        return self._lowered[key]

    def chosen(self, choices: Sequence[int]) -> dict[fx.Node, ShardingStrategy]:
        vectors = self.strategies.vectors
        return {node: vectors[node][at] for node, at in zip(self._problem.flow.nodes, choices, strict=True)}
