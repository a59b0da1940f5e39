"""Fits a graph that needs gradients: its forward and backward passes together."""

import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import interruptible, unobserved
from snugfit.internal.effects import prune
from snugfit.internal.graphs import NEAR_MINIMUM, give_results
from snugfit.internal.layouts import span_bytes
from snugfit.internal.operators import instances
from snugfit.internal.text import format_seconds, format_size
from snugfit.plugin import FittedGraph, GraphFacts, TensorMetadata, TrainingStep
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.compiling import compiled
from snugfit_autochunk._plan.step_plan import finished, search
from snugfit_autochunk._recompute.orders import Orders
from snugfit_autochunk._rewrite import prepared, prepared_joint
from snugfit_autochunk._run.checksums import checksum_bytes
from snugfit_autochunk._run.rng import devices_of, number_random_nodes, rng_state_bytes
from snugfit_autochunk._run.runner import Runner
from snugfit_autochunk._run.step import StepPlan
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_SPLIT_DROPOUT = (
    "Dropout is split: it keeps its distribution, but it does not draw the numbers that eager draws."
)
_KEYED_MASK = torch.ops.snugfit.keyed_mask.default
_WIDE_RANGE = {torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


def fit_step(
    source: fx.Graph,
    step: TrainingStep,
    device: torch.device,
    budget: int | None,
    fuse: bool,
    compile: bool,
    like: Decisions | None,
    saves_nothing: bool,
) -> FittedGraph:
    if step.obstacle is not None:
        raise SnugfitError(f"The training step cannot be fitted: {step.obstacle}.")
    plans = StepPlans(step, device, budget, fuse, compile)
    plan = plans.first(like, saves=not saves_nothing)
    graph = fx.Graph()
    inputs = [graph.placeholder(node.name) for node in source.find_nodes(op="placeholder")]
    runner = Runner(step, plans, devices_of(step.forward))

    def training_step(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return runner.forward(inputs)

    outputs = graph.call_function(training_step, tuple(inputs))
    count = len(step.epilogue.output_node().args[0])  # type: ignore[arg-type]
    graph.output(tuple(graph.call_function(operator.getitem, (outputs, at)) for at in range(count)))
    notes = [
        f"{plan.rematerialised} operators run again, for {format_seconds(plan.rematerialised_seconds)}."
    ] * bool(plan.rematerialised)
    notes += [_SPLIT_DROPOUT] * plans.splits_dropout
    module = fx.GraphModule(torch.nn.Module(), graph, "Fitted")
    figures = plan.timeline.peak_bytes(), plan.timeline.seconds, plan.loops, plan.decisions, notes, plan.code
    return FittedGraph(module, *figures, plan.timeline.steps(), plan.timeline.forward_seconds, plans.unknown)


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
    beside_bytes: int
    """What is alive throughout, outside the graph."""


class StepPlans:
    """The plans of one step. Which results get a gradient is known only in the backward pass, so the first
    plan is a guess, and others are made as they are needed."""

    def __init__(
        self, step: TrainingStep, device: torch.device, budget: int | None, fuse: bool, compile: bool
    ) -> None:
        self._step = step
        self._device = device
        self._budget = budget
        self._fuse = fuse
        self._compile = compile
        self._forward, facts = prepared(step.forward, device, fuse)
        self.unknown = facts.unknown
        inputs: Any = self._forward.find_nodes(op="placeholder")
        results: Any = self._forward.output_node().args[0]
        self._results = [facts.nodes[node].value for node in results]
        self._result_bytes = sum(
            facts.nodes[each].allocated_bytes for each in {facts.nodes[n].storage for n in results}
        )
        written = (facts.nodes[inputs[at]].value for at in step.written)
        self._copy_bytes = sum(facts.rounded(span_bytes(each)) for each in written if each.device == device)
        checked = [*(facts.nodes[node].value for node in inputs), *self._results]
        self._checksum_bytes = checksum_bytes(checked, facts)
        values = instances([known.value for known in facts.nodes.values()], TensorMetadata)
        self._may_be_early = step.is_linear and not any(_underflows(each.dtype) for each in values)
        self._forms: Sequence[bool] = (False, True)
        self._made: dict[tuple[tuple[int, ...], bool], StepPlan | None] = {}
        self._lock = threading.Lock()
        self.expected = tuple(step.seeds)
        self.is_random = self.splits_dropout = self._saves = False

    def first(self, like: Decisions | None, saves: bool) -> StepPlan:
        """Raises `BudgetError`. Unless it `saves`, every backward pass starts over from the inputs."""
        if not saves:  # A part of a longer call, whose scalars are mostly what its Python branches on.
            large = [at for at in self._step.differentiable if self._results[at].numel > 1]
            self.expected = tuple(large) or self.expected
        joint, plan = self._plan(self.expected, not saves, like)
        self._made[self.expected, not saves], self.is_random, self._saves = plan, joint.is_random, saves
        self.splits_dropout = any(node.target is _KEYED_MASK for node in joint.graph.nodes)
        # Another plan for the same call must draw the same numbers.
        self._forms = (joint.divided,) if joint.is_random else self._forms
        if not saves:
            self._made[(), False] = forward = self._plan((), False, None)[1]
            plan = plan.after(forward)
        return plan

    def curve(self, budget: int) -> Iterator[tuple[int, float]]:
        """By the figures of the chain, with no graph built. It has only the form that draws as eager does."""
        joint = self._joint(self.expected, divided=False, again=False)
        orders = Orders(Catalogue(Program(joint.graph, joint.facts)), joint.early)
        while budget > joint.beside_bytes and (order := orders.fastest(budget - joint.beside_bytes)):
            yield budget, order.seconds
            budget = int(budget * building.CURVE_RATIO)

    def ahead(self) -> tuple[tuple[int, ...], StepPlan]:
        """The roots that the next backward pass most likely starts from, and their plan."""
        with self._lock:
            self.expected = self.expected if self._saves else ()
            if (self.expected, False) not in self._made:
                try:
                    self._made[self.expected, False] = self._plan(self.expected, False, None)[1]
                except BudgetError:
                    self._made[self.expected, False] = None
            roots = self.expected if self._made[self.expected, False] else tuple(self._step.seeds)
            plan = self._made[roots, False]
        assert plan is not None
        return roots, plan

    def again(self, roots: tuple[int, ...]) -> StepPlan:
        """A plan that starts over from the inputs, while the caller holds the results."""
        with self._lock:
            plan = self._made.get((roots, False))
            if plan is None or (
                self._budget is not None and plan.timeline.peak_bytes() + self._result_bytes > self._budget
            ):
                plan = self._made[roots, True] = self._made.get((roots, True)) or self._plan_again(roots)
        return plan

    def _plan_again(self, roots: tuple[int, ...]) -> StepPlan:
        try:
            return self._plan(roots, True, None)[1]
        except BudgetError as error:
            least = error.minimum_bytes or 0
            raise BudgetError(
                "The backward pass has to start over from the inputs: it is a second one, or it begins at "
                f"other outputs than the plan expected. That needs a budget of {format_size(least)} "
                f"({least:,} bytes).\n{error}",
                minimum_bytes=least,
            ) from None

    @interruptible
    def _plan(self, roots: tuple[int, ...], again: bool, like: Decisions | None) -> tuple[_Joint, StepPlan]:
        """Eager's random numbers come before speed: the divided form is only for tighter budgets."""
        best: tuple[_Joint, building.Built] | None = None
        refusals, outlines = [], []
        with unobserved():
            for divided in self._forms:
                joint = self._joint(roots, divided, again)
                if (
                    outline := [getattr(node.target, "__name__", "") for node in joint.graph.nodes]
                ) in outlines:
                    break
                outlines.append(outline)
                limit = None if self._budget is None else max(self._budget - joint.beside_bytes, 0)
                try:
                    built = search(joint.graph, joint.facts, limit, joint.early, like)
                except BudgetError as error:
                    refusals.append(((error.minimum_bytes or 0) + joint.beside_bytes, str(error)))
                    continue
                if best is None or built.facts.peak_bytes * NEAR_MINIMUM < best[1].facts.peak_bytes:
                    best = joint, built
                if limit is not None:
                    break
            if best is None:
                raise BudgetError(min(refusals)[1], minimum_bytes=min(refusals)[0])
            joint, built = best
            plan = finished(compiled(built, limit) if self._compile else built, joint.early, limit)
        return joint, plan.beside(joint.beside_bytes)

    def _joint(self, roots: tuple[int, ...], divided: bool, again: bool) -> _Joint:
        values = [self._results[at] for at in roots]
        early = self._may_be_early and [(v.numel, v.dtype.is_floating_point) for v in values] == [(1, True)]
        graph = self._step.differentiate(self._forward, roots, divided=divided, early=early)
        if again:
            turn = next(node for node in graph.nodes if node.target is give_results)
            output = graph.output_node()
            output.args, turn.args = (output.args[0][len(turn.args) :],), ()  # type: ignore[index]
            prune(graph)
        facts, random = prepared_joint(graph, self._device, self._fuse), number_random_nodes(graph)
        beside = self._copy_bytes + rng_state_bytes(random, self._device) + self._result_bytes * again
        beside += self._checksum_bytes
        # A few scalars are the caller's: a loss made of the results, its scale, and their gradients.
        return _Joint(graph, facts, divided, early, bool(random), beside + 4 * facts.rounded(256))
