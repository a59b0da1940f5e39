"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from collections.abc import Mapping

    import torch

    from snugfit.plugin import Call, Cost, Derivative, OpCall, Rates


@hookimpl
def snugfit_plan_sharding(
    call: Call,
    mesh: Any,
    device_budget: int | float | str | None,
    optimizer: Any,
    placements: Mapping[str, Any],
    device: torch.device | None,
    gather_outputs: bool,
) -> Any:
    from snugfit_autoparallel._planning.planner import plan_sharding

    return plan_sharding(call, mesh, device_budget, optimizer, placements, device, gather_outputs)


@hookimpl
def snugfit_shard(model: torch.nn.Module, plan: Any, device_mesh: Any, gather_outputs: bool) -> Any:
    from snugfit_autoparallel._runtime.sharded import shard

    return shard(model, plan, device_mesh, gather_outputs)


@hookimpl
def snugfit_fit_mesh(
    model: torch.nn.Module, mesh: Any, data_parallel: Any, options: Mapping[str, Any]
) -> Any:
    from snugfit_autoparallel._runtime.fitted import fit_on_mesh

    return fit_on_mesh(model, mesh, data_parallel, options)


@hookimpl
def snugfit_cost(call: OpCall, rates: Rates) -> Cost | None:
    if not call.op.namespace.startswith("snugfit_"):
        return None
    from snugfit_autoparallel._rules import cost_of

    return cost_of(call, rates)


@hookimpl
def snugfit_derivative(call: OpCall) -> Derivative | None:
    if not call.op.namespace.startswith("snugfit_"):
        return None
    from snugfit_autoparallel._rules import derivative_of

    return derivative_of(call)
