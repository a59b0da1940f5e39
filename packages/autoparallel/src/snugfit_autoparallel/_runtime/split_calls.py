"""Runs a call whose operators are split over some ranks, all of which are given the same arguments."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed, plain_dispatch, with_leaves
from snugfit.internal.planning import Families, Member, Trace, TraceCache
from snugfit.internal.sizes import CallValues, Values, in_numbers, with_values
from snugfit.plugin import Call, Capture
from snugfit_autoparallel._comm.courier import Courier, Purpose
from snugfit_autoparallel._lower.routes import redistribute
from snugfit_autoparallel._lower.seeds import keeping_generators
from snugfit_autoparallel._runtime.agreement import checksum, long_digest
from snugfit_autoparallel._runtime.lowering import LoweredCall, Lowering, Prepared
from snugfit_autoparallel._runtime.parameters import Parameters, distributed, local_part, refuse_replaced
from snugfit_autoparallel._runtime.ranges import Ends, SplitRange
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._strategies.flow import DataFlow, UnsplittableError, forward_trace

_Traced = tuple[Trace, list[torch.Tensor]]
_DISAGREEMENTS = (
    "The ranks make different calls: their shapes, numbers, modes or paths through the model differ.",
    "The ranks were given different batches. A sharded model takes the same batch on every rank, or "
    "DTensors. For a DistributedSampler, pass data_parallel=True to snugfit.fit. Tensors in the model that "
    "are no buffers must be equal too.",
    "Some ranks have made this call before, and others have not.",
)


class Begun(NamedTuple):
    lowered: LoweredCall | UnsplittableError
    run: Callable[[], Any]
    """The call as it is, if it cannot be split."""
    key: Hashable
    seed: int


class SplitCalls(Sealed):
    def __init__(self, parameters: Parameters, lowering: Lowering, device_mesh: Any) -> None:
        self._parameters, self._lowering, self._mesh = parameters, lowering, device_mesh
        self._courier, self._traces = Courier.current(), TraceCache()
        self._prepared: dict[int, Prepared] = {}
        self._ranges = cache(lambda ends: Families(partial(SplitRange, lowering, ends), takes_meta=True))

    def begin(self, call: Call, gathers: bool, may_vary: bool = False) -> Begun:
        """Meets the other ranks, and plans. If the call `may_vary`, a plan for other sizes can serve it."""
        shown, real = self._shown(call)
        specs = {id(stand_in): _spec_of(tensor) for stand_in, tensor in real}
        ends = Ends(
            tuple((at, specs[id(x)]) for at, x in enumerate(shown.tensors) if id(x) in specs), gathers
        )
        shown.key = shown.key, ends
        behind = self._parameters.behind | {id(stand_in): tensor for stand_in, tensor in real}
        traced, member = self._look_up(shown, ends, may_vary)
        seed = None
        if member is not None:
            choice, values, inputs = (
                member.choice,
                member.values,
                [behind.get(id(x), x) for x in member.inputs],
            )
            seed = self._agree_on(choice.flow, inputs, values, None)
            if served := choice.serve(shown, values):
                run = partial(self._run, choice.sizes.capture, shown, inputs, served.lowered, seed, gathers)
                key = choice.flow.fingerprint, *values.values()
                return Begun(served.lowered, partial(_at, served.values, run), key, seed)
        trace, inputs = traced or self._traced(shown, ends)
        inputs, prepared = [behind.get(id(each), each) for each in inputs], self._prepared[id(trace)]
        if isinstance(flow := prepared.flow, UnsplittableError):
            seed = self._agree(repr(shown._sizes), call.tensors, True, True) if seed is None else seed
            return Begun(flow, call.run, call.key, seed)
        if seed is None:
            seed = self._agree_on(flow, inputs, {}, self._lowering.progress(prepared, flow))
        lowered = self._lowering.made_ready(prepared, flow, gathers)
        run = partial(self._run, trace.capture, shown, inputs, lowered, seed, gathers)
        return Begun(lowered, run, flow.fingerprint, seed)

    def _look_up(
        self, call: Call, ends: Ends, may_vary: bool
    ) -> tuple[_Traced | None, Member[SplitRange] | None]:
        """The call's own trace, unless a range saves making it; and its range, unless it has a plan."""
        with self._parameters.as_whole():
            traced = self._traces.find(call)
            if not may_vary or (traced and self._lowering.is_ready(self._prepared[id(traced[0])])):
                return traced, None
            member = self._ranges(ends).find(call, may_guess=False)
        if traced or member:
            return traced, member
        traced = self._traced(call, ends)
        if isinstance(flow := self._prepared[id(traced[0])].flow, UnsplittableError):
            return traced, None
        with self._parameters.as_whole():
            member = self._ranges(ends).add(call, traced[0].capture)
        if member is None or member.choice.sizes.has_late_symbols:
            return traced, None
        member.choice.flow = flow
        return traced, member

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """By our own collectives where they serve: over gloo, `full_tensor` crashes on CUDA tensors."""
        if not isinstance(tensor, DTensor):
            return tensor
        if (spec := self._usable_spec(tensor)) is None:
            return tensor.full_tensor()
        size, whole = (tensor.shape, tensor.itemsize), ShardingSpec.replicated(self._mesh.ndim)
        back = self._lowering.manager.route(*size, whole, spec) if tensor.requires_grad else None
        return redistribute(
            local_part(tensor), self._lowering.manager.route(*size, spec, whole), back, self._lowering.rank
        )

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
        ours = [rows[each] for each in self._lowering.team.ranks]
        for at, disagreement in enumerate(_DISAGREEMENTS):
            if len({row[at] for row in ours}) > 1:
                raise SnugfitError(disagreement)
        return ours[0][-1]

    def _agree_on(self, flow: DataFlow, inputs: Sequence[torch.Tensor], values: Values, state: object) -> int:
        buffers = set(map(id, self._parameters.model.buffers()))
        read = [each for at in flow.places if id(each := inputs[at]) not in buffers]
        return self._agree((flow.fingerprint, flow.constants, values), read, state, flow.is_random)

    def _traced(self, call: Call, ends: Ends) -> _Traced:
        with self._parameters.as_whole():
            trace = forward_trace(call, self._parameters.device)
            if (inputs := trace.capture.bind(call)) is None and trace.capture.gap is None:
                raise SnugfitError("The model's state changed while it was traced.")
            try:
                self._prepared[id(trace)] = Prepared(self._flow(trace, inputs or [], ends))
            except UnsplittableError as obstacle:
                self._prepared[id(trace)] = Prepared(obstacle.with_traceback(None))
            self._traces.add(call, trace)
        weakref.finalize(trace, self._prepared.pop, id(trace), None)
        return trace, inputs or []

    def _flow(self, trace: Trace, inputs: list[torch.Tensor], ends: Ends) -> DataFlow:
        if trace.device != (device := self._parameters.device):
            raise SnugfitError(f"The call's tensors are on {trace.device}, but the mesh is on {device}.")
        refuse_replaced(trace.graph, inputs)
        if trace.capture.has_side_effects and not ends.gathers:
            raise SnugfitError("A call that sets attributes or updates a cache needs gather_outputs=True.")
        return DataFlow(trace, self._lowering.names, given=dict(ends.given))

    def _run(
        self,
        capture: Capture,
        call: Call,
        inputs: list[torch.Tensor],
        lowered: LoweredCall,
        seed: int,
        gathers: bool,
    ) -> Any:
        program, flow = lowered.program, lowered.program.flow
        local = [local_part(each) if isinstance(each, DTensor) else each for each in inputs]
        given = [*(local[at] for at in flow.places), torch.tensor(seed, device="cpu")]
        with (
            plain_dispatch(),
            torch.set_grad_enabled(flow.trains),
            keeping_generators(flow.device, flow.is_random),
        ):
            results = list((lowered.fitted or program)(*given))
            outputs = flow.epilogue(*local, results)
        if not gathers:
            known = zip(results, flow.results, program.result_specs, strict=True)
            layouts = {id(each): (in_numbers(flow.value(node).shape), spec) for each, node, spec in known}
            found = (layouts.get(id(each), (tuple(each.shape), program.whole)) for each in outputs)
            pairs = zip(outputs, found, strict=True)
            outputs = [distributed(each, shape, spec, self._mesh) for each, (shape, spec) in pairs]
        return capture.finish(call, outputs)


def _at(values: Values, run: Callable[[], Any]) -> Any:
    with with_values(CallValues(values)):
        return run()


def has_dtensors(call: Call) -> bool:
    return any(isinstance(each, DTensor) for each in call.tensors)


def _spec_of(tensor: DTensor) -> ShardingSpec:
    return ShardingSpec.from_dtensor(tensor.placements)
