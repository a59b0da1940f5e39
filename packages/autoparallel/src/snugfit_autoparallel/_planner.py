"""From a model's example call to its plan."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit._fit.traces import Trace
from snugfit._fit.wrappers import unwrap
from snugfit._optimizers import state_bytes
from snugfit._sizes import forgotten_unit_hint, parse_size
from snugfit.plugin import Call, TensorMetadata
from snugfit_autoparallel._flow import Flow
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._plan import Recipe, ShardingPlan, Stored, check_placement
from snugfit_autoparallel._report import report
from snugfit_autoparallel._search import Found, Problem, Search
from snugfit_autoparallel._spec import ShardingSpec


def plan_sharding(
    call: Call,
    mesh: Any,
    device_budget: Any,
    optimizer: Any,
    placements: Mapping[str, Any],
    device: torch.device | None,
) -> ShardingPlan:
    model = plain_model(call.function)
    mesh = mesh if isinstance(mesh, Mesh) else Mesh((mesh,) if isinstance(mesh, int) else mesh)
    budget = None if device_budget is None else parse_size(device_budget, what="device_budget")
    names, parameters = names_of(model), dict(model.named_parameters())
    pinned = {_known(name, names): _pin(name, each, model, mesh) for name, each in placements.items()}
    flow = Flow(Trace(call), names, device)
    if optimizer is not None and not flow.trains:
        raise SnugfitError(
            "An optimizer was given, but the call has no gradients. Plan outside torch.no_grad()."
        )
    factors = _state_factors(optimizer, parameters)
    problem = problem_of(flow, model, mesh, budget, pinned, factors)
    try:
        found = (search := Search(problem)).fastest()
    except BudgetError as error:
        raise BudgetError(
            f"{error}{forgotten_unit_hint(device_budget)}", minimum_bytes=error.minimum_bytes
        ) from None
    specs = {**pinned, **{name: found.program.chosen[node].output for node, name in flow.parameters.items()}}
    whole = ShardingSpec.replicated(len(mesh.shape))
    stored = {
        name: Stored(tuple(each.shape), specs.get(name, whole), factors.get(name, 0.0))
        for name, each in parameters.items()
    }
    text = report(problem, found, search.strategies.without_rule)
    return ShardingPlan(
        mesh, found.peak_bytes, found.seconds, found.gap, budget, stored, recipe_of(found), text
    )


def plain_model(model: Any) -> nn.Module:
    inner, options = unwrap(model)
    if options is not None:
        raise SnugfitError(
            "Shard the plain model, not a fitted one: a sharded model chunks by itself if it must."
        )
    for name, each in inner.named_parameters():
        if type(each) is not nn.Parameter:
            raise SnugfitError(f"{name!r} is a {type(each).__name__}. Only plain parameters can be sharded.")
    return inner  # type: ignore[no-any-return]


def names_of(model: nn.Module) -> dict[str, str]:
    """For each path to a parameter, its one name."""
    names = {id(each): name for name, each in model.named_parameters()}
    return {path: names[id(each)] for path, each in model.named_parameters(remove_duplicate=False)}


def problem_of(
    flow: Flow,
    model: nn.Module,
    mesh: Mesh,
    budget: int | None,
    pinned: Mapping[str, ShardingSpec],
    factors: Mapping[str, float],
) -> Problem:
    read, whole, idle = (
        {node.meta.get("state") for node in flow.inputs},
        ShardingSpec.replicated(len(mesh.shape)),
        0,
    )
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
    return Problem(flow, mesh, budget, pinned, factors, idle)


def recipe_of(found: Found) -> Recipe:
    names = tuple(each.name for each in found.program.chosen.values())
    return Recipe(found.program.flow.fingerprint, names, found.room_bytes)


def _known(name: str, names: Mapping[str, str]) -> str:
    if name not in names:
        raise ValueError(
            f"placements names {name!r}, which is no parameter. Names are those of named_parameters()."
        )
    return names[name]


def _pin(name: str, placements: Any, model: nn.Module, mesh: Mesh) -> ShardingSpec:
    from torch.distributed.tensor import Shard

    ndim = model.get_parameter(name).ndim
    given = placements if isinstance(placements, tuple | list) else [placements]
    given = [Shard(each.dim + ndim) if type(each) is Shard and each.dim < 0 else each for each in given]
    check_placement(name, spec := ShardingSpec.from_dtensor(given), ndim, mesh)
    return spec


def _state_factors(optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> dict[str, float]:
    if optimizer is None:
        return {}
    if isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError("optimizer must be a class or a function of the parameters: sharding replaces them.")
    trained = {name: TensorMetadata.of(each) for name, each in parameters.items() if each.requires_grad}
    sizes = {value: state_bytes(optimizer, [value]) for value in set(trained.values())}
    return {name: sizes[value] / max(value.nbytes, 1) for name, value in trained.items()}
