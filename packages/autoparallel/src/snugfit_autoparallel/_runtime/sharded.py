"""The model that `snugfit.shard` returns."""

import types
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import ACTIVITY, Sealed
from snugfit.internal.devices import concrete_device
from snugfit.internal.planning import window_onto
from snugfit.plugin import Call
from snugfit_autoparallel._comm.courier import Courier
from snugfit_autoparallel._comm.rank import Rank, Teammates, members
from snugfit_autoparallel._plan import ShardingPlan, check_model
from snugfit_autoparallel._planning.planner import problem_of
from snugfit_autoparallel._planning.search import ShardingProblem
from snugfit_autoparallel._runtime.layout import check_spans_the_world
from snugfit_autoparallel._runtime.lowering import Lowering
from snugfit_autoparallel._runtime.parameters import Parameters, check_that_ranks_agree
from snugfit_autoparallel._runtime.passes import forward_pass, watch_backward
from snugfit_autoparallel._runtime.split_calls import SplitCalls
from snugfit_autoparallel._strategies.flow import DataFlow, UnsplittableError
from snugfit_autoparallel._strategies.given import plain_model


def shard(model: nn.Module, plan: Any, device_mesh: Any, gather_outputs: bool) -> Any:
    if not isinstance(plan, ShardingPlan):
        raise TypeError(f"plan must come from snugfit.plan_sharding, but got {type(plan).__name__}.")
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"device_mesh must come from init_device_mesh, but got {type(device_mesh).__name__}.")
    check_spans_the_world(device_mesh.size())
    with (channel := Courier.current().channel).together(), torch.inference_mode(False):
        plan = channel.collect(plan if channel.rank == 0 else None)[0]
        if tuple(device_mesh.shape) != plan.mesh.shape:
            raise SnugfitError(
                f"The plan is for a mesh of {plan.mesh.shape}, but this one is {tuple(device_mesh.shape)}."
            )
        check_that_ranks_agree(model, f"{gather_outputs=}")
        check_model(plan, plain_model(model))
        runtime = ShardedRuntime(model, plan, device_mesh, gather_outputs)
        channel.collect(None)
    return window_onto(model, runtime)


class ShardedRuntime(Sealed):
    def __init__(self, model: nn.Module, plan: ShardingPlan, device_mesh: Any, gathers: bool) -> None:
        self._model, self._plan, self._gathers, self._courier = model, plan, gathers, Courier.current()
        self._specs = {name: each.spec for name, each in plan._parameters.items()}
        rank, device = Rank.of(device_mesh, plan.mesh), concrete_device(torch.device(device_mesh.device_type))
        parameters = Parameters(model, device_mesh, rank, device)
        parameters.take_over(
            {name: (self._specs[name], x.dtype, device) for name, x in model.named_parameters()}
        )
        parameters.show_as({})
        team = Teammates(members(device_mesh, range(device_mesh.ndim)))
        lowering = Lowering(model, self, rank, team, plan.mesh)
        self._calls = SplitCalls(parameters, lowering, device_mesh)
        lowering.plans[plan._recipe.fingerprint, self.terms()] = plan

    def problem(self, flow: DataFlow, gathers: bool) -> ShardingProblem:
        plan = self._plan
        factors = {name: each.state_factor for name, each in plan._parameters.items() if each.state_factor}
        return problem_of(flow, self._model, plan.mesh, plan._budget_bytes, self._specs, factors, gathers)

    def terms(self) -> Hashable:
        return None

    def make_way(self, refusal: BudgetError) -> bool:
        return False

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if ACTIVITY.tracing:
            return function(*args, **kwargs)
        with forward_pass(self._courier):
            lowered, run, key, _ = self._calls.begin(Call(function, args, kwargs), self._gathers)
            if isinstance(lowered, UnsplittableError):
                raise UnsplittableError(str(lowered))
            result = run()
        watch_backward(self._courier, result, (id(self), key))
        return result

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        return (
            self.call(method, args, kwargs) if Call(method, args, kwargs).tensors else method(*args, **kwargs)
        )

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> NoReturn:
        raise SnugfitError("A sharded model's plan is the one that snugfit.plan_sharding returned.")

    def attribute(self, wrapper: Any, name: str) -> None:
        return None

    def remake(self) -> NoReturn:
        raise SnugfitError("A sharded model cannot be pickled or copied. Use its state_dict().")
