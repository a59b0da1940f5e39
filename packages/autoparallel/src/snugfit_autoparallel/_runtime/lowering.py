"""Gives each rank of a team its program for a call, fitted into the budget."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import nn

from snugfit import BudgetError
from snugfit.internal.calls import Sealed, without_collections
from snugfit.internal.ranks import Team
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
class Prepared:
    flow: DataFlow | UnsplittableError
    plan: ShardingPlan | None = None
    program: RankProgram | None = None
    fitted: LocalTrace | None = None
    terms: Hashable = None
    """What it was planned beside."""
    is_new: bool = True
    others: dict[Hashable, tuple[Any, Any, Any]] = field(default_factory=dict)
    """Its plans for other terms, which come round again: the same three fields."""

    def take(
        self, terms: Hashable, plan: ShardingPlan, program: RankProgram, fitted: LocalTrace | None
    ) -> None:
        if self.program is not None:
            self.others[self.terms] = self.plan, self.program, self.fitted
            self.others = dict(list(self.others.items())[-_MOST_TERMS:])
        self.terms, self.plan, self.program, self.fitted = terms, plan, program, fitted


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
        """It then has the plan for the present terms."""
        if (terms := self.owner.terms()) in prepared.others:
            prepared.take(terms, *prepared.others.pop(terms))
        return prepared.program is not None and prepared.terms == terms

    def progress(self, prepared: Prepared, flow: DataFlow) -> Hashable:
        """All ranks must have come equally far."""
        return self.is_ready(prepared), (flow.fingerprint, self.owner.terms()) in self.plans

    def make_ready(self, prepared: Prepared, flow: DataFlow, gathers: bool) -> None:
        while not self.is_ready(prepared):
            try:
                with without_collections():
                    plan, program, local = self.lowered(problem := self.problem(flow, gathers))
                    if local is not None:
                        self.fit(problem, plan, local, self.team)
                prepared.take(self.owner.terms(), plan, program, local)
                prepared.is_new = True
                self.plans[flow.fingerprint, prepared.terms] = plan
            except BudgetError as refusal:
                if not self.owner.make_way(refusal):
                    raise

    def problem(self, flow: DataFlow, gathers: bool) -> ShardingProblem:
        return replace(self.owner.problem(flow, gathers), groups=self.rank.groups)

    def lowered(self, problem: ShardingProblem) -> tuple[ShardingPlan, RankProgram, LocalTrace | None]:
        """The last is still to be fitted. A new plan leaves the parameters where they are."""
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
        return plan, program, LocalTrace(program, problem.with_gradients) if is_fitted else None

    def fit(self, problem: ShardingProblem, plan: ShardingPlan, local: LocalTrace, team: Team) -> None:
        room = plan._recipe.room_bytes
        assert room is not None
        try:
            local.fit(room, problem.fitting, team)
        except BudgetError as error:
            least = (
                (problem.budget_bytes or room) - room + local.trace.with_overheads(error.minimum_bytes or 0)
            )
            raise problem.refusal(least, str(error)) from None

    def _planned(self, problem: ShardingProblem, strategies: Strategies) -> Any:
        """Or the refusal, which all are to raise as their own."""
        try:
            return plan_of(problem, Search(problem, strategies).fastest(), self._model, strategies)
        except BudgetError as error:
            return str(error), error.minimum_bytes
