"""Plans one joint graph within a budget."""

from functools import partial
from itertools import groupby
from typing import Any

from torch import fx

from snugfit import BudgetError
from snugfit.internal.graphs import NodeInfo, give_gradient, give_results
from snugfit.internal.ranks import Team
from snugfit.internal.sizes import only_numbers
from snugfit.plugin import GraphFacts
from snugfit_autochunk._emit.fetches import insert_fetches
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.fragmentation import insert_releases
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.sized import searched
from snugfit_autochunk._plan.stored import remembered
from snugfit_autochunk._recompute.orders import Orders
from snugfit_autochunk._run.absences import absent_gradients
from snugfit_autochunk._run.fetches import releasing_step
from snugfit_autochunk._run.rng import devices_of, replay_rng
from snugfit_autochunk._run.step import StepPlan, backward_pass, inputs_read_later, storages_read_later
from snugfit_autochunk._search.program import Transfer
from snugfit_autochunk._search.select import Catalogue

# Where the exact check finds a plan too large, the next is chosen for this share of the budget.
_RETREAT = 0.97
# Running each layer's forward pass twice takes about 1.35 times as long.
_SLOW, _BEYOND = 1.5, (1.5, 1.2)


def search(
    graph: fx.Graph,
    facts: GraphFacts,
    budget: int | None,
    host_bytes: int,
    early: bool,
    hasty: bool,
    team: Team | None,
) -> building.Built:
    """Raises `BudgetError`: if it is `hasty`, without the slow search for the smallest plan."""

    def within(catalogue: Catalogue, limit: int | None) -> building.Built:
        return remembered(
            catalogue,
            (limit, host_bytes, early),
            partial(_search, catalogue, limit, host_bytes, early, hasty),
        )

    built = searched(graph, facts, budget, within, team, host_bytes)
    assert built is not None
    return built


def _search(
    catalogue: Catalogue, budget: int | None, host_bytes: int, early: bool, hasty: bool
) -> building.Built:
    orders = Orders(catalogue, early, host_bytes)
    built = (
        None
        if budget is None
        else building.leaving_room(catalogue, budget, partial(_in_order, catalogue, orders))
    )
    if budget is not None and host_bytes and building.is_slow(built, _SLOW):
        built = building.better(built, _parking(catalogue, orders, budget, host_bytes), budget)
    if built is not None:
        return built
    if hasty and budget is not None:
        raise BudgetError("No order of the step fits.")
    # The windows that were searched for this budget would break ties otherwise than for the next.
    steps = [(orders if budget is None else Orders(catalogue, early, host_bytes)).smallest().steps]
    parking = Planner(catalogue, steps, host_bytes=host_bytes)
    planners = [Planner(catalogue, steps), parking] if parking.selector.can_park else [parking]
    fitting = (building.fastest(each, budget) for each in planners if budget is not None)
    return next(filter(None, fitting), None) or building.last_resort(planners, budget)


def _in_order(catalogue: Catalogue, orders: Orders, budget: int) -> building.Built | None:
    target = budget
    while target and (order := orders.fastest(target)) is not None:
        for structure in (order.loop_ends, None):
            if built := building.fastest(Planner(catalogue, [order.steps], structure), budget):
                return built
        target = int(target * _RETREAT)
    return None


def _parking(catalogue: Catalogue, orders: Orders, budget: int, host_bytes: int) -> building.Built | None:
    """The order is one for a larger budget, and what lies idle makes up the difference."""
    for share in _BEYOND:
        if (order := orders.fastest(int(budget * share))) is not None:
            planner = Planner(catalogue, [order.steps], host_bytes=host_bytes)
            if planner.selector.can_park and (built := building.fastest(planner, budget)):
                return built
    return None


def finished(built: building.Built, early: bool, budget: int | None) -> StepPlan:
    graph, facts, schedule = built.graph, built.facts, built.catalogue.schedule(built.decisions.orders[0])
    turn = next(node for node in graph.nodes if node.target is give_results)
    read = storages_read_later(facts)
    working = (node for node in backward_pass(facts) if facts.nodes[node].storage is node)
    runs = groupby(working, lambda node: node.target is give_gradient)
    program, seen, rematerialised = schedule.program, set(), []
    for step in schedule.steps:
        rematerialised += [step] * (step in seen and not isinstance(step, Transfer))
        seen.add(step)
    known: dict[str, Any] = {
        "rematerialised": len(rematerialised),
        "rematerialised_seconds": sum(step.facts.cost.seconds for step in rematerialised),
        "timeline": built.timeline,
        "loops": list(building.summaries(facts, built.timeline)),
        "decisions": built.decisions,
        "cotangent_layouts": None if early else NodeInfo(turn).tensor_meta,
        "groups": [[node.args[0] for node in run] for gives, run in runs if gives],
        "absent": absent_gradients(program.graph),
        "inputs_read_later": inputs_read_later(facts),
        "results_read_later": [at for at, node in enumerate(turn.args) if facts.nodes[node].storage in read],
    }
    with only_numbers():
        insert_releases(graph, facts, budget)
    known["fetches"] = insert_fetches(graph, facts)
    replay_rng(graph, devices_of(program.graph))
    module = building.module_of(graph)
    return StepPlan(
        releasing_step(module.forward) if known["fetches"] else module.forward, module.code, **known
    )
