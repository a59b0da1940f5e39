"""The smallest budget in which a graph is predicted to run within some time."""

from collections.abc import Callable

import torch
from torch import fx

from snugfit.internal.cache import store
from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._plan.bodies import beside_bodies, has_bodies, with_costs
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.step_plans import StepPlans
from snugfit_autochunk._plan.stored import key_for
from snugfit_autochunk._rewrite import Workspace, prepared, with_kernels
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

# The search stops this close. The margin is for what building a plan finds beyond the search's figures.
_CLOSE, _MARGIN = 1.02, 1.03
_FIRST_STEP = 4


def budget_for_time(
    graph: fx.Graph, device: torch.device, seconds: float, fuse: bool, facts: GraphFacts, host_bytes: int = 0
) -> int:
    """The plain call's peak, if no smaller budget will do."""
    if has_bodies(graph):  # Each body, and the rest, may be slower by the same share.
        share, beside = seconds / facts.seconds, beside_bodies(graph, facts)
        inner = {body: analyse(body, device) for body in beside}
        least = {x: budget_for_time(x, device, inner[x].seconds * share, fuse, inner[x]) for x in beside}
        graph = with_costs(graph, {x: Cost(0, least[x], inner[x].seconds * share) for x in beside}, {})
        return min(budget_for_time(graph, device, seconds, fuse, analyse(graph, device)), facts.peak_bytes)
    key = key_for(Program(graph, facts), ("a budget for", seconds, fuse, facts.peak_bytes, host_bytes))
    if type(found := (store.read(key) or {}).get("bytes")) is not int:
        store.write(key, {"bytes": (found := _searched(graph, device, seconds, fuse, facts, host_bytes))})
    return found


def _searched(
    graph: fx.Graph, device: torch.device, seconds: float, fuse: bool, facts: GraphFacts, host_bytes: int
) -> int:
    if facts.step is None:
        seconds_at = _inference_times(graph, device, fuse)
    elif facts.step.obstacle is None:
        seconds_at = StepPlans(facts.step, device, None, host_bytes, fuse, False).times()
    else:
        return facts.peak_bytes
    too_small, enough = 0.0, float(facts.peak_bytes)
    while enough > max(too_small * _CLOSE, 1):
        # Small budgets are the slowest to search, so they are approached from above.
        budget = (too_small * enough) ** 0.5 or enough / _FIRST_STEP
        found = seconds_at(int(budget))
        too_small, enough = (budget, enough) if found is None or found > seconds else (too_small, budget)
    return min(int(enough * _MARGIN), facts.peak_bytes)


def _inference_times(source: fx.Graph, device: torch.device, fuse: bool) -> Callable[[int], float | None]:
    graph, facts = prepared(source, device, fuse)
    facts = with_kernels(graph, facts, Workspace(), False) if fuse else facts
    planner = Planner(Catalogue(Program(graph, facts)))

    def seconds_at(budget: int) -> float | None:
        path = planner.fastest(budget)
        return None if path is None else sum(map(planner.selector.seconds_of, path))

    return seconds_at
