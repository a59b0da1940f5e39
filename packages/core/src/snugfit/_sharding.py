"""`snugfit.plan_sharding` and `snugfit.shard`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit._call.call import check_module, example_call
from snugfit._memory.optimizers import OptimizerLike
from snugfit._registry import ask


def plan_sharding(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Any,
    device_budget: int | float | str | None = None,
    optimizer: OptimizerLike | None = None,
    placements: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    gather_outputs: bool = True,
) -> Any:
    """The fastest way to run `model(*args, **kwargs)` on a mesh. It needs no process group.

    `mesh` is a shape, such as `(2, 4)`, or a `snugfit_autoparallel.Mesh`. `device_budget` bounds all tensors
    on each device, with the state of `optimizer`; if nothing fits, `BudgetError` is raised. `placements` pins
    parameters, by name, to DTensor placements, and names the arguments that will be DTensors. `device` is the
    kind to plan for, which need not be here; by default it is the example's. Grad mode decides between
    training and inference. `gather_outputs` is as `shard` will be given it.
    """
    check_module(model)
    options: dict[str, Any] = {
        "device_budget": device_budget,
        "optimizer": optimizer,
        "placements": placements or {},
        "gather_outputs": gather_outputs,
    }
    options["device"] = None if device is None else torch.device(device)
    return ask("snugfit_plan_sharding", call=example_call(model, args, kwargs), mesh=mesh, **options)


def shard(model: torch.nn.Module, plan: Any, device_mesh: Any, *, gather_outputs: bool = True) -> Any:
    """`model`, with DTensors for parameters, running as `plan` says. Every rank calls this.

    Make the optimizer afterwards. Unless `gather_outputs`, results are DTensors.
    """
    check_module(model)
    return ask(
        "snugfit_shard", model=model, plan=plan, device_mesh=device_mesh, gather_outputs=gather_outputs
    )
