"""Gives each rank of a team its program for a call, fitted into the budget."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import nn

from snugfit import BudgetError
from snugfit.internal.calls import Sealed, without_collections
from snugfit.internal.ranks import Team
from snugfit.internal.text import format_size
from snugfit_autoparallel._comm.rank import Rank, Teammates
from snugfit_autoparallel._lower.local import LocalTrace
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._plan import ShardingPlan
from snugfit_autoparallel._planning.planner import plan_of
from snugfit_autoparallel._planning.search import Search, ShardingProblem
from snugfit_autoparallel._runtime.agreement import decided_by_first
from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager
from snugfit_autoparallel._strategies.flow import DataFlow, UnsplittableError
from snugfit_autoparallel._strategies.given import names_of
from snugfit_autoparallel._strategies.strategies import Strategies

_MOST_TERMS = 8


@dataclass
class LoweredCall:
    """What this rank runs for a call."""

    plan: ShardingPlan
    program: RankProgram
    fitted: LocalTrace | None
    is_new: bool = True
    """It has not run yet."""


@dataclass
class Prepared:
    flow: DataFlow | UnsplittableError
    by_terms: dict[Hashable, LoweredCall] = field(default_factory=dict)
    """Terms come round again, as in a loop that calls the model twice before each backward pass."""


class Owner(Protocol):
    """Of the model's state, and of the budget."""

    def problem(self, flow: DataFlow, gathers: bool) -> ShardingProblem: ...

    def terms(self) -> Hashable:
        """A call is planned again if they change."""

    def make_way(self, refusal: BudgetError) -> bool:
        """Whether the terms have eased, as when state has left the device, so that the call may fit now."""


class Lowering(Sealed):
    def __init__(self, model: nn.Module, owner: Owner, rank: Rank, team: Teammates, links: Mesh) -> None:
        self._model, self.owner, self.rank, self.team = model, owner, rank, team
        self.names, self.manager = names_of(model), ShapeConsistencyManager(links)
        self.plans: dict[Hashable, ShardingPlan] = {}
        """By the fingerprint of their call, and their terms."""

    def is_ready(self, prepared: Prepared) -> bool:
        return self.owner.terms() in prepared.by_terms

    def progress(self, prepared: Prepared, flow: DataFlow) -> Hashable:
        """All ranks must have come equally far."""
        return self.is_ready(prepared), (flow.fingerprint, self.owner.terms()) in self.plans

    def made_ready(self, prepared: Prepared, flow: DataFlow, gathers: bool) -> LoweredCall:
        while (terms := self.owner.terms()) not in prepared.by_terms:
            try:
                with without_collections():
                    lowered = self.lowered(problem := self.problem(flow, gathers))
                    if lowered.fitted is not None:
                        self.fit(problem, lowered.plan, lowered.fitted, self.team)
                prepared.by_terms = dict([*prepared.by_terms.items(), (terms, lowered)][-_MOST_TERMS:])
                self.plans[flow.fingerprint, terms] = lowered.plan
            except BudgetError as refusal:
                self.team.collect(None)  # It raises if the refusal was of another team's call.
                if not self.owner.make_way(refusal):
                    raise
        return prepared.by_terms[terms]

    def problem(self, flow: DataFlow, gathers: bool) -> ShardingProblem:
        return replace(self.owner.problem(flow, gathers), groups=self.rank.groups)

    def lowered(self, problem: ShardingProblem) -> LoweredCall:
        """Its trace is still to be fitted. A new plan leaves the parameters where they are."""
        flow = problem.flow
        strategies = Strategies(flow, problem.mesh, problem.pinned)
        plan = self.plans.get((flow.fingerprint, self.owner.terms()))
        # A plan's file may have been edited, or the rules changed since.
        if plan is None or strategies._by_names(plan._recipe.strategies) is None:
            plan = decided_by_first(self.team, lambda: self._planned(problem, strategies))
            if isinstance(plan, tuple):
                raise BudgetError(plan[0], minimum_bytes=plan[1])
        chosen = strategies._by_names(plan._recipe.strategies)
        assert chosen is not None
        program = RankProgram(flow, chosen, self.manager, self.rank, problem.gathers, problem.fetches)
        is_fitted = plan._recipe.room_bytes is not None
        return LoweredCall(plan, program, LocalTrace(program, problem.with_gradients) if is_fitted else None)

    def fit(self, problem: ShardingProblem, plan: ShardingPlan, local: LocalTrace, team: Team) -> None:
        room = plan._recipe.room_bytes
        assert room is not None
        limit = min(room, problem.fitting.budget_bytes or room)
        try:
            local.fit(limit, problem.fitting, team)
        except BudgetError as error:
            least = local.trace.with_overheads(error.minimum_bytes or 0)
            if limit < room:
                raise BudgetError(
                    f"A rank's share of the call does not fit in a budget of {format_size(limit)}. The "
                    f"smallest that works is {format_size(least)} ({least:,} bytes). {error}",
                    minimum_bytes=least,
                ) from None
            raise problem.refusal((problem.budget_bytes or room) - room + least, str(error)) from None

    def _planned(self, problem: ShardingProblem, strategies: Strategies) -> Any:
        """Or the refusal, which all are to raise as their own."""
        try:
            return plan_of(problem, Search(problem, strategies).fastest(), self._model, strategies)
        except BudgetError as error:
            return str(error), error.minimum_bytes
