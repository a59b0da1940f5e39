"""Plans one joint graph within a budget."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from typing import Any

from torch import fx

from snugfit._graph.facts import forward_seconds, timed
from snugfit._graph.steps import Absence, give_gradient, give_results
from snugfit.plugin import GraphFacts, LoopSummary, TensorMetadata
from snugfit_autochunk import _building as building
from snugfit_autochunk._fragmentation import insert_releases
from snugfit_autochunk._planner import Planner
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue, Structure
from snugfit_autochunk._training.absences import absent_gradients
from snugfit_autochunk._training.draws import devices_of, replay_draws
from snugfit_autochunk._training.orders import Orders

# Where the exact check finds a plan too large, the next is chosen for this share of the budget.
_RETREAT = 0.97


@dataclass(frozen=True)
class Recipe:
    """What it takes to plan the same operators at other sizes with no search."""

    outline: Hashable
    steps: Sequence[int]
    loops: Structure


@dataclass(frozen=True)
class StepPlan:
    start: Callable[..., Generator[Any, Any, Any]]
    """Given the inputs, it yields the results, is sent the seeds' gradients, and yields each gradient."""
    code: str
    peak_bytes: int
    seconds: float
    redone: int
    """How many operations run more than once."""
    redone_seconds: float
    loops: Sequence[LoopSummary]
    timeline: Sequence[tuple[float, int]]
    forward_seconds: float | None
    recipe: Recipe
    seed_layouts: Sequence[TensorMetadata] | None
    """None where the one seed's gradient is taken as 1, and what is yielded must be scaled."""
    groups: Sequence[Sequence[int]]
    """The targets of the gradients, in runs that are ready at once."""
    absent: Callable[[frozenset[Absence]], set[int]]
    inputs_read_later: Sequence[int]
    results_read_later: Sequence[int]

    def beside(self, size: int) -> StepPlan:
        """With `size` bytes more alive throughout."""
        return replace(
            self,
            peak_bytes=self.peak_bytes + size,
            timeline=[(seconds, peak + size) for seconds, peak in self.timeline],
            loops=[replace(loop, peak_bytes=loop.peak_bytes + size) for loop in self.loops],
        )

    def after(self, forward: StepPlan) -> StepPlan:
        """With the figures of both, where this plan starts over once `forward` has given the results."""
        later = (
            replace(each, start_seconds=forward.seconds + (each.start_seconds or 0)) for each in self.loops
        )
        return replace(
            self,
            peak_bytes=max(self.peak_bytes, forward.peak_bytes),
            seconds=self.seconds + forward.seconds,
            timeline=[*forward.timeline, *self.timeline],
            forward_seconds=forward.seconds,
            loops=[*forward.loops, *later],
        )


def search(
    graph: fx.Graph, facts: GraphFacts, budget: int | None, early: bool, like: Recipe | None
) -> building.Built:
    """Raises `BudgetError`."""
    catalogue = Catalogue(program := Program(graph, facts))
    if budget is not None and like is not None and like.outline == _outline(program):
        steps = [program.operations[at] for at in like.steps]
        if built := building.fastest(Planner(catalogue, [steps], like.loops), budget):
            return built
    orders, target = Orders(catalogue, early), budget
    while budget is not None and target and (order := orders.fastest(target)) is not None:
        for structure in (order.structure, None):
            if built := building.fastest(Planner(catalogue, [order.steps], structure), budget):
                return built
        target = int(target * _RETREAT)
    planner = Planner(catalogue, [orders.smallest().steps])
    if budget is None:
        return building.smallest(planner)
    return building.fastest(planner, budget) or building.smallest_or_refusal(planner, budget)


def finished(built: building.Built, early: bool, budget: int | None) -> StepPlan:
    graph, facts, schedule = built.graph, built.facts, built.planner.selector.schedules[0]
    turn = next(node for node in graph.nodes if node.target is give_results)
    read = _read_later(facts)
    working = (node for node in _backward_pass(facts) if facts.nodes[node].storage is node)
    runs = groupby(working, lambda node: node.target is give_gradient)
    program, seen, redone = schedule.program, set(), []
    for step in schedule.steps:
        redone += [step] * (step in seen)
        seen.add(step)
    places = {step: at for at, step in enumerate(program.operations)}
    known: dict[str, Any] = {
        "peak_bytes": facts.peak_bytes,
        "seconds": facts.seconds,
        "redone": len(redone),
        "redone_seconds": sum(step.facts.cost.seconds for step in redone),
        "loops": list(building.summaries(built)),
        "timeline": timed(facts),
        "forward_seconds": forward_seconds(facts),
        "recipe": Recipe(_outline(program), [places[step] for step in schedule.steps], built.structure),
        "seed_layouts": None if early else facts.nodes[turn].value,
        "groups": [[node.args[0] for node in run] for gives, run in runs if gives],
        "absent": absent_gradients(program.graph),
        "inputs_read_later": inputs_read_later(facts),
        "results_read_later": [at for at, node in enumerate(turn.args) if facts.nodes[node].storage in read],
    }
    insert_releases(graph, facts, budget)
    replay_draws(graph, devices_of(program.graph))
    module = building.module_of(graph)
    return StepPlan(module.forward, module.code, **known)


def inputs_read_later(joint: GraphFacts) -> list[int]:
    read, inputs = _read_later(joint), (node for node in joint.nodes if node.op == "placeholder")
    return [at for at, node in enumerate(inputs) if node in read]


def _read_later(joint: GraphFacts) -> set[fx.Node]:
    return {joint.nodes[source].storage for node in _backward_pass(joint) for source in node.all_input_nodes}


def _backward_pass(joint: GraphFacts) -> list[fx.Node]:
    return list(dropwhile(lambda node: node.target is not give_results, joint.nodes))[1:-1]


def _outline(program: Program) -> Hashable:
    """Equal for programs in which the same orders are valid."""
    makers = {result: at for at, step in enumerate(program.operations) for result in step.results}
    return tuple(
        (step.node.target.__name__, *(makers.get(each.storage) for each in step.operands))  # type: ignore[union-attr]
        for step in program.operations
    )
