"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from collections.abc import Mapping

    import torch

    from snugfit.plugin import Call


@hookimpl
def snugfit_plan_sharding(
    call: Call,
    mesh: Any,
    device_budget: int | float | str | None,
    optimizer: Any,
    placements: Mapping[str, Any],
    device: torch.device | None,
) -> Any:
    from snugfit_autoparallel._planning.planner import plan_sharding

    return plan_sharding(call, mesh, device_budget, optimizer, placements, device)


@hookimpl
def snugfit_shard(model: torch.nn.Module, plan: Any, device_mesh: Any, gather_outputs: bool) -> Any:
    from snugfit_autoparallel._runtime.sharded import shard

    return shard(model, plan, device_mesh, gather_outputs)
