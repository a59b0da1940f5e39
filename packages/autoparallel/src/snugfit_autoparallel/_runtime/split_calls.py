"""Runs a call whose operators are split over some ranks, all of which are given the same arguments."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import Sealed, plain_dispatch, with_leaves
from snugfit.internal.planning import Trace, TraceCache
from snugfit.plugin import Call
from snugfit_autoparallel._comm.courier import Courier, Purpose
from snugfit_autoparallel._comm.rank import Rank, Teammates
from snugfit_autoparallel._lower.local import LocalTrace
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._lower.routes import redistribute
from snugfit_autoparallel._lower.seeds import keeping_generators
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._plan import ShardingPlan
from snugfit_autoparallel._planning.planner import plan_of
from snugfit_autoparallel._planning.search import Search, ShardingProblem
from snugfit_autoparallel._runtime.agreement import checksum, decided_by_first, long_digest
from snugfit_autoparallel._runtime.parameters import Parameters, distributed, local_part, refuse_replaced
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager
from snugfit_autoparallel._strategies.flow import DataFlow, UnsplittableError, forward_trace
from snugfit_autoparallel._strategies.given import names_of
from snugfit_autoparallel._strategies.strategies import Strategies

_DISAGREEMENTS = (
    "The ranks make different calls: their shapes, numbers, modes or paths through the model differ.",
    "The ranks were given different batches. A sharded model takes the same batch on every rank, or "
    "DTensors. For a DistributedSampler, pass data_parallel=True to snugfit.fit. Tensors in the model that "
    "are no buffers must be equal too.",
    "Some ranks have made this call before, and others have not.",
)


@dataclass
class Prepared:
    flow: DataFlow | UnsplittableError
    plan: ShardingPlan | None = None
    program: RankProgram | None = None
    fitted: LocalTrace | None = None
    terms: Hashable = None
    """What it was planned beside."""
    is_new: bool = True


class Owner(Protocol):
    """Of the model's state, and of the budget."""

    def problem(self, flow: DataFlow, gathers: bool) -> ShardingProblem: ...

    def terms(self) -> Hashable:
        """A call is planned again if they change."""

    def make_way(self, refusal: BudgetError) -> bool:
        """Whether state has left the device, so that the call may fit now."""


class SplitCalls(Sealed):
    def __init__(
        self, parameters: Parameters, owner: Owner, device_mesh: Any, rank: Rank, team: Teammates, links: Mesh
    ) -> None:
        self._parameters, self._owner, self._mesh, self._rank, self._team = (
            parameters,
            owner,
            device_mesh,
            rank,
            team,
        )
        self._courier, self._names = Courier.current(), names_of(parameters.model)
        self._manager, self._traces = ShapeConsistencyManager(links), TraceCache()
        self._prepared: dict[int, Prepared] = {}
        self.plans: dict[Hashable, ShardingPlan] = {}
        """By the fingerprint of their call, and their terms."""

    def begin(self, call: Call, gathers: bool) -> tuple[Prepared, Callable[[], Any], int]:
        """Meets the other ranks and plans. Gives what runs the call, unless it cannot be split; and a
        seed."""
        shown, real = self._shown(call)
        trace, inputs, prepared = self._traced(shown, {id(k): _spec_of(v) for k, v in real}, gathers)
        behind = self._parameters.behind | {id(stand_in): tensor for stand_in, tensor in real}
        inputs, flow = [behind.get(id(each), each) for each in inputs], prepared.flow
        if isinstance(flow, UnsplittableError):
            return prepared, call.run, self._agree(repr(shown._sizes), call.tensors, True, True)
        key, buffers = (flow.fingerprint, self._owner.terms()), set(map(id, self._parameters.model.buffers()))
        read = [each for at in flow.places if id(each := inputs[at]) not in buffers]
        is_ready = prepared.program is not None and prepared.terms == key[1]
        seed = self._agree(
            (flow.fingerprint, flow.constants), read, (is_ready, key in self.plans), flow.is_random
        )
        while prepared.program is None or prepared.terms != self._owner.terms():
            try:
                self._lower(prepared, flow, gathers)
            except BudgetError as refusal:
                if not self._owner.make_way(refusal):
                    raise
        return prepared, lambda: self._run(trace, shown, inputs, prepared, seed, gathers), seed

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """By our own collectives where they serve: over gloo, `full_tensor` crashes on CUDA tensors."""
        if not isinstance(tensor, DTensor):
            return tensor
        if (spec := self._usable_spec(tensor)) is None:
            return tensor.full_tensor()
        size, whole = (tensor.shape, tensor.itemsize), ShardingSpec.replicated(self._mesh.ndim)
        back = self._manager.route(*size, whole, spec) if tensor.requires_grad else None
        return redistribute(local_part(tensor), self._manager.route(*size, spec, whole), back, self._rank)

    def _usable_spec(self, tensor: DTensor) -> ShardingSpec | None:
        try:
            spec = _spec_of(tensor)
        except ValueError:
            return None
        return (
            spec if torch.equal(tensor.device_mesh.mesh, self._mesh.mesh) and spec == spec.summed() else None
        )

    def _shown(self, call: Call) -> tuple[Call, list[tuple[torch.Tensor, DTensor]]]:
        """A DTensor stays where it is, and the trace sees its whole shape. One of integers is gathered: it is
        small, and the model's Python may look at it, as at a mask."""
        real: list[tuple[torch.Tensor, DTensor]] = []

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if not (isinstance(tensor, DTensor) and tensor.is_floating_point() and self._usable_spec(tensor)):
                return self.whole(tensor)
            blank = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad
            )
            real.append((blank, tensor))
            return blank

        return with_leaves(call, stand_in) if has_dtensors(call) else call, real

    def _agree(self, outline: object, tensors: Sequence[torch.Tensor], state: object, is_random: bool) -> int:
        """Gives the first rank's seed."""
        sums = [checksum(each) for each in tensors if not isinstance(each, DTensor)]
        facts = [
            *map(long_digest, (outline, sums, state)),
            int(torch.randint(1 << 62, (), device="cpu")) if is_random else 0,
        ]
        rows = self._courier.meet(Purpose.STARTING_A_CALL, (id(self), facts[0]), facts)
        ours = [rows[each] for each in self._team.ranks]
        for at, disagreement in enumerate(_DISAGREEMENTS):
            if len({row[at] for row in ours}) > 1:
                raise SnugfitError(disagreement)
        return ours[0][-1]

    def _traced(
        self, call: Call, specs: dict[int, ShardingSpec], gathers: bool
    ) -> tuple[Trace, list[torch.Tensor], Prepared]:
        given = {at: specs[id(each)] for at, each in enumerate(call.tensors) if id(each) in specs}
        call.key = call.key, tuple(given.items()), gathers
        with self._parameters.as_whole():
            if (found := self._traces.find(call)) is None:
                trace = forward_trace(call, self._parameters.device)
                if (inputs := trace.capture.bind(call)) is None and trace.capture.gap is None:
                    raise SnugfitError("The model's state changed while it was traced.")
                try:
                    self._prepared[id(trace)] = Prepared(self._flow(trace, inputs or [], given, gathers))
                except UnsplittableError as obstacle:
                    self._prepared[id(trace)] = Prepared(obstacle.with_traceback(None))
                self._traces.add(call, trace)
                weakref.finalize(trace, self._prepared.pop, id(trace), None)
                found = trace, inputs or []
        return *found, self._prepared[id(found[0])]

    def _flow(
        self, trace: Trace, inputs: list[torch.Tensor], given: dict[int, ShardingSpec], gathers: bool
    ) -> DataFlow:
        if trace.device != (device := self._parameters.device):
            raise SnugfitError(f"The call's tensors are on {trace.device}, but the mesh is on {device}.")
        refuse_replaced(trace.graph, inputs)
        if trace.capture.has_side_effects and not gathers:
            raise SnugfitError("A call that sets attributes or updates a cache needs gather_outputs=True.")
        return DataFlow(trace, self._names, given=given)

    def _lower(self, prepared: Prepared, flow: DataFlow, gathers: bool) -> None:
        """A call that has no plan yet is planned with the parameters where they are."""
        problem, key = (
            replace(self._owner.problem(flow, gathers), groups=self._rank.groups),
            (flow.fingerprint, self._owner.terms()),
        )
        strategies = Strategies(flow, problem.mesh, problem.pinned)
        plan = self.plans.get(key)
        # A plan's file may have been edited, or the rules changed since.
        if plan is None or strategies._by_names(plan._recipe.strategies) is None:
            plan = decided_by_first(self._team, lambda: self._planned(problem, strategies))
            if isinstance(plan, tuple):
                raise BudgetError(plan[0], minimum_bytes=plan[1])
        chosen, room = strategies._by_names(plan._recipe.strategies), plan._recipe.room_bytes
        assert chosen is not None
        program, local = RankProgram(flow, chosen, self._manager, self._rank, gathers, problem.fetches), None
        if room is not None:
            local, beside = LocalTrace(program, problem.with_gradients), (problem.budget_bytes or room) - room
            try:
                local.fit(room, problem.fitting, self._team)
            except BudgetError as error:
                least = beside + local.trace.with_overheads(error.minimum_bytes or 0)
                raise problem.refusal(least, str(error)) from None
        self.plans[key] = prepared.plan = plan
        prepared.program, prepared.fitted, prepared.terms = program, local, key[1]

    def _planned(self, problem: ShardingProblem, strategies: Strategies) -> Any:
        """Or the refusal, which all are to raise as their own."""
        try:
            return plan_of(problem, Search(problem, strategies).fastest(), self._parameters.model, strategies)
        except BudgetError as error:
            return str(error), error.minimum_bytes

    def _run(
        self,
        trace: Trace,
        call: Call,
        inputs: list[torch.Tensor],
        prepared: Prepared,
        seed: int,
        gathers: bool,
    ) -> Any:
        program = prepared.program
        assert program is not None
        flow, local = (
            program.flow,
            [local_part(each) if isinstance(each, DTensor) else each for each in inputs],
        )
        given = [*(local[at] for at in flow.places), torch.tensor(seed, device="cpu")]
        with (
            plain_dispatch(),
            torch.set_grad_enabled(flow.trains),
            keeping_generators(flow.device, flow.is_random),
        ):
            results = list((prepared.fitted or program)(*given))
            outputs = flow.epilogue(*local, results)
        if not gathers:
            known = zip(results, flow.results, program.result_specs, strict=True)
            layouts = {id(each): (flow.value(node).shape, spec) for each, node, spec in known}
            found = (layouts.get(id(each), (tuple(each.shape), program.whole)) for each in outputs)
            pairs = zip(outputs, found, strict=True)
            outputs = [distributed(each, shape, spec, self._mesh) for each, (shape, spec) in pairs]
        return trace.capture.finish(call, outputs)


def has_dtensors(call: Call) -> bool:
    return any(isinstance(each, DTensor) for each in call.tensors)


def _spec_of(tensor: DTensor) -> ShardingSpec:
    return ShardingSpec.from_dtensor(tensor.placements)
