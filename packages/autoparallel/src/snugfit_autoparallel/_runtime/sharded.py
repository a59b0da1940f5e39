"""The model that `snugfit.shard` returns."""

import re
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from snugfit import SnugfitError
from snugfit.internal.calls import ACTIVITY, Sealed, plain_dispatch, with_leaves
from snugfit.internal.devices import concrete_device
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Trace, TraceCache, window_onto
from snugfit.plugin import Call
from snugfit_autoparallel._lower.collectives import Rank, redistribute
from snugfit_autoparallel._lower.local import LocalTrace
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._plan import Recipe, ShardingPlan, check_model
from snugfit_autoparallel._planning.planner import problem_of, recipe_of
from snugfit_autoparallel._planning.search import Search
from snugfit_autoparallel._runtime.agreement import checksum, decided_by_first, differing
from snugfit_autoparallel._runtime.parameters import Parameters, distributed, is_replaced, local_part
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager
from snugfit_autoparallel._strategies.flow import DataFlow, forward_trace
from snugfit_autoparallel._strategies.given import names_of, plain_model
from snugfit_autoparallel._strategies.strategies import Strategies

_LITERALS = re.compile(r"-?\b(\d+|True|False)\b")
"""Ranks differ in these, such as the start of a shard."""
_DISAGREEMENTS = (
    "The ranks make different calls: their shapes, numbers, modes or paths through the model differ.",
    "The ranks were given different batches. A sharded model takes the same global batch on every rank, or "
    "DTensors. Use no DistributedSampler. Tensors in the model that are no buffers must be equal too.",
    "Some ranks have made this call before, and others have not.",
)


def shard(model: nn.Module, plan: Any, device_mesh: Any, gather_outputs: bool) -> Any:
    if not isinstance(plan, ShardingPlan):
        raise TypeError(f"plan must come from snugfit.plan_sharding, but got {type(plan).__name__}.")
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"device_mesh must come from init_device_mesh, but got {type(device_mesh).__name__}.")
    if device_mesh.size() != dist.get_world_size():
        raise SnugfitError(
            f"The mesh has {device_mesh.size()} devices, but the world {dist.get_world_size()} ranks."
        )
    plan = decided_by_first(lambda: plan)
    if tuple(device_mesh.shape) != plan.mesh.shape:
        raise SnugfitError(
            f"The plan is for a mesh of {plan.mesh.shape}, but this one is {tuple(device_mesh.shape)}."
        )
    rank, device = Rank.of(device_mesh), concrete_device(torch.device(device_mesh.device_type))
    tensors = [(name, t.shape, t.dtype) for name, t in (*model.named_parameters(), *model.named_buffers())]
    if differing([(tensors, gather_outputs)], rank, device)[0] is not None:
        raise SnugfitError("The ranks have different models, or differ in gather_outputs.")
    check_model(plan, plain_model(model))
    with torch.inference_mode(False):
        runtime = ShardedRuntime(model, plan, device_mesh, rank, device, gather_outputs)
    return window_onto(model, runtime)


@dataclass
class _Prepared:
    flow: DataFlow
    program: RankProgram | None = None
    fitted: LocalTrace | None = None


class ShardedRuntime(Sealed):
    def __init__(
        self,
        model: nn.Module,
        plan: ShardingPlan,
        device_mesh: Any,
        rank: Rank,
        device: torch.device,
        gathers: bool,
    ) -> None:
        self._model, self._plan, self._mesh, self._rank, self._device = model, plan, device_mesh, rank, device
        self._gathers, self._names = gathers, names_of(model)
        self._specs = {name: each.spec for name, each in plan._parameters.items()}
        self._parameters = Parameters(model, self._specs, device_mesh, rank, device)
        self._recipes = {plan._recipe.fingerprint: plan._recipe}
        self._manager, self._traces = ShapeConsistencyManager(plan.mesh), TraceCache()
        self._prepared: dict[int, _Prepared] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if ACTIVITY.tracing:
            return function(*args, **kwargs)
        call = Call(function, args, kwargs)
        if any(isinstance(each, DTensor) for each in call.tensors):
            call = with_leaves(call, lambda each: self._whole(each) if isinstance(each, DTensor) else each)
        trace, inputs, prepared = self._traced(call)
        flow = prepared.flow
        seed = int(torch.randint(1 << 62, (), device="cpu")) if flow.is_random else 0
        buffers = set(map(id, self._model.buffers()))
        read = (inputs[at] for at in flow.places)
        sums = [checksum(each) for each in read if id(each) not in buffers and not isinstance(each, DTensor)]
        facts = (flow.fingerprint, flow.constants), sums, flow.fingerprint in self._recipes
        odd, seed = differing(facts, self._rank, self._device, seed)
        if odd is not None:
            raise SnugfitError(_DISAGREEMENTS[odd])
        program = prepared.program or self._lower(prepared)
        local = [local_part(each) if isinstance(each, DTensor) else each for each in inputs]
        program.seed = seed
        with plain_dispatch(), torch.set_grad_enabled(flow.trains):
            results = list((prepared.fitted or program)(*(local[at] for at in flow.places)))
            outputs = flow.epilogue(*local, results)
        if not self._gathers:
            known = zip(results, flow.results, program.result_specs, strict=True)
            layouts = {id(each): (flow.value(node).shape, spec) for each, node, spec in known}
            found = (layouts.get(id(each), (tuple(each.shape), program.whole)) for each in outputs)
            outputs = [
                distributed(each, shape, spec, self._mesh)
                for each, (shape, spec) in zip(outputs, found, strict=True)
            ]
        return trace.capture.finish(call, outputs)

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

    def _whole(self, tensor: DTensor) -> torch.Tensor:
        """By our own collectives where they serve: over gloo, `full_tensor` crashes on CUDA tensors."""
        try:
            spec = ShardingSpec.from_dtensor(tensor.placements)
        except ValueError:
            return tensor.full_tensor()
        if tensor.device_mesh != self._mesh or spec != spec.summed():
            return tensor.full_tensor()
        size, whole = (tensor.shape, tensor.itemsize), ShardingSpec.replicated(self._mesh.ndim)
        back = self._manager.route(*size, whole, spec) if tensor.requires_grad else None
        return redistribute(local_part(tensor), self._manager.route(*size, spec, whole), back, self._rank)

    def _traced(self, call: Call) -> tuple[Trace, list[torch.Tensor], _Prepared]:
        with self._parameters.as_whole():
            if (found := self._traces.find(call)) is None:
                flow = DataFlow(trace := forward_trace(call), self._names)
                if trace.device != self._device:
                    raise SnugfitError(
                        f"The call's tensors are on {trace.device}, but the mesh is on {self._device}."
                    )
                if (inputs := trace.capture.bind(call)) is None:
                    raise SnugfitError("The model's state changed while it was traced.")
                self._check(trace, flow, inputs)
                self._traces.add(call, trace)
                self._prepared[id(trace)] = _Prepared(flow)
                weakref.finalize(trace, self._prepared.pop, id(trace), None)
                found = trace, inputs
        trace, inputs = found
        return (
            trace,
            [self._parameters.behind.get(id(each), each) for each in inputs],
            self._prepared[id(trace)],
        )

    def _check(self, trace: Trace, flow: DataFlow, inputs: list[torch.Tensor]) -> None:
        for node, at in zip(flow.inputs, flow.places, strict=True):
            if is_replaced(inputs[at]):
                raise SnugfitError(
                    f"{NodeInfo(node).state!r} is a parameter from before the model was sharded. It would no "
                    "longer be trained. Read it from its module, or keep it in an nn.ParameterList."
                )
        if trace.capture.has_side_effects and not self._gathers:
            raise SnugfitError("A call that sets attributes or updates a cache needs gather_outputs=True.")

    def _lower(self, prepared: _Prepared) -> RankProgram:
        """A call that the plan has not seen is planned with the parameters where they are."""
        flow, plan = prepared.flow, self._plan
        factors = {name: each.state_factor for name, each in plan._parameters.items() if each.state_factor}
        problem = problem_of(flow, self._model, plan.mesh, plan._budget_bytes, self._specs, factors)
        strategies = Strategies(flow, plan.mesh, self._specs)
        if flow.fingerprint not in self._recipes:
            self._recipes[flow.fingerprint] = decided_by_first(
                lambda: recipe_of(Search(problem, strategies).fastest())
            )
        recipe: Recipe = self._recipes[flow.fingerprint]
        vectors = strategies.vectors
        named = zip(vectors.items(), recipe.strategies, strict=False)
        chosen = {node: each for (node, vector), name in named for each in vector if each.name == name}
        if len(chosen) < len(vectors):  # The plan's file was edited, or the rules have changed since.
            del self._recipes[flow.fingerprint]
            return self._lower(prepared)
        program = RankProgram(flow, chosen, self._manager, self._rank, self._gathers)
        if recipe.room_bytes is not None:
            fitted = (local := LocalTrace(program)).fit(recipe.room_bytes)
            outline = (
                _LITERALS.sub("", fitted.listing or fitted.module.code),
                [each.chunk for each in fitted.loops],
            )
            if differing([outline], self._rank, self._device)[0] is not None:
                raise SnugfitError(
                    "The ranks fitted their programs differently. Give them like devices and threads."
                )
            prepared.fitted = local
        prepared.program = program
        return program
