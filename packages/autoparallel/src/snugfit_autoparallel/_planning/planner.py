"""From a model's example call to its plan."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import without_collections
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.text import forgotten_unit_hint, parse_size
from snugfit.plugin import Call
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._plan import Recipe, ShardingPlan, Stored
from snugfit_autoparallel._planning.report import report
from snugfit_autoparallel._planning.search import Found, Search, ShardingProblem
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._strategies.constructor import StrategiesConstructor
from snugfit_autoparallel._strategies.flow import DataFlow
from snugfit_autoparallel._strategies.given import plain_model, state_factors
from snugfit_autoparallel._strategies.strategies import Strategies


@without_collections()
def plan_sharding(
    call: Call,
    mesh: Any,
    device_budget: Any,
    optimizer: Any,
    placements: Mapping[str, Any],
    device: torch.device | None,
    gathers: bool,
) -> ShardingPlan:
    budget = None if device_budget is None else parse_size(device_budget, what="device_budget")
    model = plain_model(call.function)
    parameters = dict(model.named_parameters())
    strategies = StrategiesConstructor(
        model, call.args, call.kwargs, mesh=mesh, placements=placements, device=device
    )
    flow, mesh, pinned = strategies._flow, strategies.mesh, strategies._pinned
    if optimizer is not None and not flow.trains:
        raise SnugfitError(
            "An optimizer was given, but the call has no gradients. Plan outside torch.no_grad()."
        )
    factors = state_factors(optimizer, parameters)
    problem = problem_of(flow, model, mesh, budget, pinned, factors, gathers)
    try:
        found = Search(problem, strategies).fastest()
    except BudgetError as error:
        raise BudgetError(
            f"{error}{forgotten_unit_hint(device_budget)}", minimum_bytes=error.minimum_bytes
        ) from None
    return plan_of(problem, found, model, strategies)


def plan_of(problem: ShardingProblem, found: Found, model: nn.Module, strategies: Strategies) -> ShardingPlan:
    flow, mesh, factors, parameters = (
        problem.flow,
        problem.mesh,
        problem.state_factors,
        dict(model.named_parameters()),
    )
    specs = {
        **problem.pinned,
        **{name: found.program.chosen[node].output for node, name in flow.parameters.items()},
    }
    whole = ShardingSpec.replicated(len(mesh.shape))
    stored = {
        name: Stored(tuple(each.shape), specs.get(name, whole), factors.get(name, 0.0))
        for name, each in parameters.items()
    }
    text = report(problem, found, strategies._without_rule)
    return ShardingPlan(
        mesh,
        found.peak_bytes,
        found.seconds,
        found.gap,
        problem.budget_bytes,
        stored,
        _recipe_of(found),
        text,
    )


def problem_of(
    flow: DataFlow,
    model: nn.Module,
    mesh: Mesh,
    budget: int | None,
    pinned: Mapping[str, ShardingSpec],
    factors: Mapping[str, float],
    gathers: bool,
) -> ShardingProblem:
    read = {NodeInfo(node).state for node in flow.inputs}
    whole = ShardingSpec.replicated(len(mesh.shape))
    idle = 0
    for node in flow.kept_whole:
        if pinned.get(name := flow.parameters.get(node, ""), whole) != whole:
            raise SnugfitError(f"The call writes into or returns {name!r}, so that must be replicated.")
    read.update(flow.parameters.values())
    for name, each in (*model.named_parameters(), *model.named_buffers()):
        if name not in read:
            size = (
                math.prod(pinned.get(name, whole).local_shape(tuple(each.shape), mesh.shape)) * each.itemsize
            )
            idle += flow.priced.rounded(math.ceil(size * (1 + factors.get(name, 0))))
    has_state = any(factors.values())
    return ShardingProblem(flow, mesh, budget, factors, idle, pinned, gathers, has_temporaries=has_state)


def _recipe_of(found: Found) -> Recipe:
    names = tuple(each.name for each in found.program.chosen.values())
    return Recipe(found.program.flow.fingerprint, names, found.budget_bytes)
