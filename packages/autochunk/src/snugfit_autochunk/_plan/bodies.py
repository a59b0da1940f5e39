"""A graph whose nodes call other graphs. Each of those is planned once, in what its worst call leaves it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from snugfit import BudgetError
from snugfit.internal.graphs import NodeInfo, Outcome, named
from snugfit.plugin import Cost, FittedGraph, GraphFacts

Fit = Callable[[fx.Graph, int | None], FittedGraph]


def has_bodies(graph: fx.Graph) -> bool:
    return any(NodeInfo(node).body is not None for node in graph.nodes)


def beside_bodies(graph: fx.Graph, facts: GraphFacts) -> dict[fx.Graph, int]:
    """For each: the most that is alive around a call of it, once each tensor is freed at its last use."""
    last = {facts.nodes[each].storage: node for node in graph.nodes for each in (node, *node.all_input_nodes)}
    found, alive = dict[fx.Graph, int](), 0
    for node in graph.nodes:
        if (body := NodeInfo(node).body) is not None:
            found[body] = max(found.get(body, 0), alive)
        ending = {facts.nodes[each].storage for each in (node, *node.all_input_nodes)}
        alive += facts.nodes[node].allocated_bytes
        alive -= sum(facts.nodes[each].allocated_bytes for each in ending if last[each] is node)
    return found


def fit_with_bodies(source: fx.Graph, facts: GraphFacts, budget: int | None, fit: Fit) -> FittedGraph:
    """Raises `BudgetError`."""

    def within(body: fx.Graph, beside: int) -> FittedGraph:
        if budget is not None and budget > beside:
            with suppress(BudgetError):
                return fit(body, budget - beside)
        return fit(body, None)  # The whole is then refused, with its own minimum.

    plans = {body: within(body, beside) for body, beside in beside_bodies(source, facts).items()}
    costs = {body: Cost(0, each.peak_bytes, each.seconds) for body, each in plans.items()}
    names = {body: f"body_{at}" for at, body in enumerate(plans)}
    whole = fit(
        with_costs(source, costs, {x: named(plans[x].module.forward, names[x]) for x in plans}), budget
    )
    listings = (plans[x].module.code.replace("def forward(self, ", f"def {names[x]}(", 1) for x in plans)
    return replace(
        whole,
        loops=[
            *whole.loops,
            *(replace(x, start_seconds=None) for each in plans.values() for x in each.loops),
        ],
        listing="\n\n".join([whole.module.code.strip(), *map(str.strip, listings)]) + "\n",
        unknown=[node for each in (whole, *plans.values()) for node in each.unknown],
        notes=["Repeated modules share a plan, whose loops are listed once, with their own bytes alone."],
    )


def with_costs(source: fx.Graph, costs: Mapping[fx.Graph, Cost], targets: Mapping[fx.Graph, Any]) -> fx.Graph:
    """A copy in which each such node is a call like any other."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(source, {}))
    for node in graph.nodes:
        if (body := (info := NodeInfo(node)).body) is not None:
            node.target, info.body, info.kind = targets.get(body, node.target), None, list(costs).index(body)
            info.outcome = partial(_constant, Outcome(info.tensor_meta, costs[body]))
    return graph


def _constant(outcome: Outcome, values: Any) -> Outcome:
    return outcome
