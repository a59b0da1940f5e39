"""The plans of one training step, for each set of results that its backward pass may start from."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit import BudgetError
from snugfit.internal.calls import interruptible, unobserved
from snugfit.internal.effects import prune
from snugfit.internal.graphs import NEAR_MINIMUM, give_results
from snugfit.internal.layouts import span_bytes
from snugfit.internal.operators import instances
from snugfit.internal.ranks import Team
from snugfit.internal.sizes import current_values, followed, in_numbers, resolved, sizes_in, with_numbers
from snugfit.internal.text import format_size
from snugfit.plugin import GraphFacts, TensorMetadata, TrainingStep
from snugfit_autochunk._emit.piece_size import is_piece_size
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.compiling import with_faster_code
from snugfit_autochunk._plan.sized import SizedPlan
from snugfit_autochunk._plan.step_plan import finished, search
from snugfit_autochunk._plan.teams import is_true_of_any
from snugfit_autochunk._recompute.orders import Orders
from snugfit_autochunk._rewrite import Workspace, prepared, prepared_joint
from snugfit_autochunk._run.checksums import checksum_bytes, unevenness_bytes
from snugfit_autochunk._run.rng import number_random_nodes, rng_state_bytes
from snugfit_autochunk._run.step import StepPlan
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_MOST_EXACT = 4
_WIDE_RANGE = {torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


def _underflows(dtype: torch.dtype) -> bool:
    """A gradient of 1 would leave too little in float16 or float8, which a loss is scaled to prevent."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype not in _WIDE_RANGE


@dataclass(frozen=True)
class _Joint:
    graph: fx.Graph
    facts: GraphFacts
    divided: bool
    early: bool
    is_random: bool
    beside_bytes: Callable[[], int]
    """What is alive throughout, outside the graph, at the present sizes."""


class Made(NamedTuple):
    plan: StepPlan
    sized: SizedPlan | None


class StepPlans:
    """The plans of one step. Which results get a gradient is known only in the backward pass, so the first
    plan is a guess, and others are made as they are needed."""

    def __init__(
        self,
        step: TrainingStep,
        device: torch.device,
        budget: int | None,
        host_bytes: int,
        fuse: bool,
        compile: bool,
        unspelled: Callable[[], "StepPlans"] | None = None,
        workspace: Workspace | None = None,
        team: Team | None = None,
    ) -> None:
        """`unspelled` makes the plans that call the code of the `Function`s that `step` has as operators."""
        self._unspelled = unspelled and cache(unspelled)
        self.step = step
        self._device, self._team = device, team
        # Asking takes a trip between the hosts, so it is done once for each plan and size.
        self._on_any_rank = lru_cache(lambda flag, *_: is_true_of_any(team, flag))
        self._budget, self.host_bytes = budget, host_bytes
        self._fuse = fuse
        self._compile = compile
        self._workspace = workspace or Workspace()
        self._forward, facts = prepared(step.forward, device, fuse, self._workspace)
        self.unknown = facts.unknown
        inputs: Any = self._forward.find_nodes(op="placeholder")
        results: Any = self._forward.output_node().args[0]
        self._results = [facts.nodes[node].value for node in results]
        self._storages = [facts.nodes[each] for each in {facts.nodes[n].storage for n in results}]
        self._inputs, self._facts = [facts.nodes[node].value for node in inputs], facts
        self._symbols, self._exact = followed(), lru_cache(_MOST_EXACT)(self._planned_exactly)
        values = instances([known.value for known in facts.nodes.values()], TensorMetadata)
        self._may_be_early = step.is_linear and not any(_underflows(each.dtype) for each in values)
        self._forms: Sequence[bool] = (False, True)
        self._made: dict[tuple[tuple[int, ...], bool], Made | None] = {}
        self._lock = threading.Lock()
        self.expected = tuple(step.seeds)
        self.is_random = self.splits_dropout = self._saves = False

    def first(self, saves: bool, hasty: bool) -> Made:
        """Raises `BudgetError`. Unless it `saves`, every backward pass starts over from the inputs."""
        if not saves:  # A part of a longer call, whose scalars are mostly what its Python branches on.
            large = [at for at in self.step.differentiable if self._results[at].numel > 1]
            self.expected = tuple(large) or self.expected
        joint, made = self._plan(self.expected, not saves, hasty)
        self._made[self.expected, not saves], self.is_random, self._saves = made, joint.is_random, saves
        self.splits_dropout = any(
            node.target is torch.ops.snugfit.keyed_mask.default for node in joint.graph.nodes
        )
        # Another plan for the same call must draw the same numbers.
        self._forms = (joint.divided,) if joint.is_random else self._forms
        if saves:
            return made
        self._made[(), False] = forward = self._plan((), False)[1]
        return Made(made.plan.after(forward.plan), forward.sized)  # Such a part has symbols only for floats.

    def times(self) -> Callable[[int], float | None]:
        """For each budget, by the figures of the chain, with no graph built. Dropout draws as eager does."""
        joint = self._joint(self.expected, divided=False, again=False)
        orders, beside = (
            Orders(Catalogue(Program(joint.graph, joint.facts)), joint.early, self.host_bytes),
            joint.beside_bytes(),
        )

        def seconds_at(budget: int) -> float | None:
            order = orders.fastest(budget - beside) if budget > beside else None
            return None if order is None else order.seconds

        return seconds_at

    def curve(self, budget: int) -> Iterator[tuple[int, float]]:
        seconds_at = self.times()
        while (seconds := seconds_at(budget)) is not None:
            yield budget, seconds
            budget = int(budget * building.CURVE_RATIO)

    def ahead(self) -> tuple[tuple[int, ...], StepPlan]:
        """The roots that the next backward pass most likely starts from, and their plan."""
        with self._lock:
            self.expected = self.expected if self._saves else ()
            for roots in (self.expected, tuple(self.step.seeds)):
                if (roots, False) not in self._made:
                    try:
                        self._made[roots, False] = self._plan(roots, False)[1]
                    except BudgetError:
                        self._made[roots, False] = None
                if plan := self._for_this_call(self._made[roots, False]):
                    return roots, plan
        raise AssertionError("the first plan serves every call that it is given")

    def in_their_place(self) -> "StepPlans | None":
        """Others, if what a custom backward reads has changed since it was traced."""
        if self._unspelled is None or self.step.spelled is None or self.step.spelled.is_current():
            return None
        with self._lock, unobserved(), self._symbols.followed() if self._symbols else nullcontext():
            plans = self._unspelled()
        plans._forms = self._forms
        return plans

    def again(self, roots: tuple[int, ...]) -> StepPlan:
        """A plan that starts over from the inputs, while the caller holds the results."""
        with self._lock:
            if plan := self._for_this_call(self._made.get((roots, False)), self.result_bytes()):
                return plan
            if (roots, True) not in self._made:
                try:
                    self._made[roots, True] = self._plan_again(roots)
                except BudgetError:
                    if self._symbols is None:
                        raise
                    self._made[roots, True] = None  # This call may be smaller than the largest.
            plan = self._for_this_call(self._made[roots, True])
            values = current_values()
            return plan or replace(self._exact(roots, repr(values)), values=values)

    def _for_this_call(self, made: Made | None, beside_bytes: int = 0) -> StepPlan | None:
        if made is None:
            return None
        values: Any = current_values()
        bound = made.sized.bound(values.planned) if made.sized else ({}, made.plan.timeline.peak_bytes())
        fails = bound is None or bool(
            beside_bytes and self._budget and bound[1] + beside_bytes > self._budget
        )
        if self._team is not None:
            fails = self._on_any_rank(fails, id(made), repr(values and values.planned), bool(beside_bytes))
        if bound is None or fails:
            return None
        if made.sized is None:
            return made.plan
        values.update({name: size for name, size in bound[0].items() if is_piece_size(name)})
        return replace(made.plan, values=values) if values.require(made.sized.guesses) else None

    def _planned_exactly(self, roots: tuple[int, ...], values: str) -> StepPlan:
        """For the present sizes, which are `values`."""
        exact = copy(self)
        exact._forward, exact._symbols = with_numbers(self._forward), None
        return exact._plan_again(roots).plan

    def result_bytes(self) -> int:
        return sum(self._span(k.value) if sizes_in(k.value) else k.allocated_bytes for k in self._storages)

    def _span(self, value: TensorMetadata) -> int:
        return self._facts.rounded(span_bytes(in_numbers(value))) if value.device == self._device else 0

    def _beside_bytes(self, random: int, again: bool) -> int:
        checked = [*self._inputs, *self._results]
        beside = sum(self._span(self._inputs[at]) for at in self.step.written)
        beside += rng_state_bytes(random, self._device) + self.result_bytes() * again
        beside += checksum_bytes(in_numbers(checked), self._facts)
        beside += sum(unevenness_bytes(each) for each in checked if sizes_in(each))
        # A few scalars are the caller's: a loss made of the results, its scale, and their gradients.
        return beside + 4 * self._facts.rounded(256)

    def _plan_again(self, roots: tuple[int, ...]) -> Made:
        try:
            return self._plan(roots, True)[1]
        except BudgetError as error:
            least = error.minimum_bytes or 0
            raise BudgetError(
                "The backward pass has to start over from the inputs: it is a second one, or it begins at "
                f"other outputs than the plan expected. That needs a budget of {format_size(least)} "
                f"({least:,} bytes).\n{error}",
                minimum_bytes=least,
            ) from None

    @interruptible
    def _plan(self, roots: tuple[int, ...], again: bool, hasty: bool = False) -> tuple[_Joint, Made]:
        """Eager's random numbers come before speed: the divided form is only for tighter budgets."""
        best: tuple[_Joint, building.Built] | None = None
        refusals, outlines = [], []
        with unobserved(), self._symbols.followed() if self._symbols else nullcontext():
            for divided in self._forms:
                joint = self._joint(roots, divided, again)
                outline = [getattr(node.target, "__name__", "") for node in joint.graph.nodes]
                if not is_true_of_any(self._team, outline not in outlines):
                    break
                outlines.append(outline)
                beside = joint.beside_bytes()
                limit = None if self._budget is None else max(self._budget - beside, 0)
                try:
                    built = search(
                        joint.graph, joint.facts, limit, self.host_bytes, joint.early, hasty, self._team
                    )
                except BudgetError as error:
                    refusals.append(((error.minimum_bytes or 0) + beside, str(error)))
                    continue
                if best is None or built.facts.peak_bytes * NEAR_MINIMUM < best[1].facts.peak_bytes:
                    best = joint, built
                if limit is not None:
                    break
            if best is None:
                raise BudgetError(min(refusals)[1], minimum_bytes=min(refusals)[0])
            joint, built = best
            built = building.overlapped(with_faster_code(built, limit, self._fuse, self._compile), limit)
            symbols = self._symbols
            sized = (
                SizedPlan(built, symbols, self._budget, joint.beside_bytes, self.host_bytes)
                if symbols
                else None
            )
            return joint, Made(finished(built, joint.early, limit).beside(joint.beside_bytes()), sized)

    def _joint(self, roots: tuple[int, ...], divided: bool, again: bool) -> _Joint:
        values = resolved([self._results[at] for at in roots])
        early = self._may_be_early and [(v.numel, v.dtype.is_floating_point) for v in values] == [(1, True)]
        graph = self.step.differentiate(self._forward, roots, divided=divided, early=early)
        if again:
            turn = next(node for node in graph.nodes if node.target is give_results)
            output = graph.output_node()
            output.args, turn.args = (output.args[0][len(turn.args) :],), ()  # type: ignore[index]
            prune(graph)
        facts = prepared_joint(graph, self._device, self._fuse, self._workspace)
        random = number_random_nodes(graph)
        return _Joint(graph, facts, divided, early, bool(random), partial(self._beside_bytes, random, again))
