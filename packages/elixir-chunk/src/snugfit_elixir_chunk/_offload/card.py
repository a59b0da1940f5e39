"""Holds each call within what the model state leaves of the device, and moves state out if it must."""

import weakref

from snugfit import BudgetError
from snugfit.internal.memory import Use
from snugfit.internal.planning import Analysed, Ledger, Trace
from snugfit.internal.text import format_size
from snugfit.plugin import FittedGraph
from snugfit_elixir_chunk._planning.choice import Division, OffloadProblem
from snugfit_elixir_chunk._planning.plan import OffloadPlan, describe
from snugfit_elixir_chunk._runtime.engine import Engine

# State never moves back. So evaluation, which chunks cheaply, claims only this much unless it must.
_SHARE_WITHOUT_GRADIENTS = 0.25


class LiveGraph:
    """What a call keeps for its backward pass. It lives as long as the call's autograd nodes do."""

    def __init__(self) -> None:
        self.nbytes = 0


class OffloadedDevice:
    """The `SharedDevice` of an offloaded model."""

    def __init__(
        self, engine: Engine, problem: OffloadProblem, division: Division, trace: Trace, buffer_bytes: int
    ) -> None:
        self._engine, self._device, self._host = engine, problem.device, problem.host
        self._choice = division.choice
        self._example = division.activations
        self._unverified = trace.unverified
        self._buffer_bytes, self._input_bytes, self._beside_bytes = buffer_bytes, 0, 0
        self._most_bytes = problem.other_bytes + self._example.nbytes
        self._allowed_bytes, self._chunked_share = self._device.nbytes, 1.0
        if self._example.is_chunked:
            self._allowed_bytes = self._example.nbytes
            self._chunked_share = self._allowed_bytes / max(trace.peak_bytes, 1)
        self._graph, self._earlier = LiveGraph(), weakref.WeakSet[LiveGraph]()

    def start_call(self, input_bytes: int) -> None:
        self._graph, self._input_bytes = LiveGraph(), input_bytes

    def end_call(self) -> LiveGraph:
        graph, self._graph = self._graph, LiveGraph()
        self._earlier.add(graph)
        return graph

    @property
    def plan(self) -> OffloadPlan:
        timeline = self._choice.timeline.beside({Use.ACTIVATIONS: self._most_bytes})
        where = self._engine.lanes.device, self._engine.ranks.size
        return describe(self._choice.layout, timeline, *where, self._unverified, self._example.notes)

    def available_bytes(self, source: Analysed, ledger: Ledger, need: int | None) -> int:
        if need is not None and source.differentiable:  # It may now run as it is, with no trace of its own.
            self._graph.nbytes = need
        free = self._free_bytes(self._beside(source, ledger, need))
        return min(free, self._allowed_bytes) if ledger.is_whole(source) else free

    def offer(self, source: Analysed, ledger: Ledger, wanted_bytes: int) -> None:
        self._beside_bytes = self._beside(source, ledger)
        if not source.differentiable:
            wanted_bytes = min(wanted_bytes, int(_SHARE_WITHOUT_GRADIENTS * self._device.nbytes))
        elif ledger.is_whole(source):
            wanted_bytes = int(wanted_bytes * self._chunked_share)
            self._allowed_bytes = max(self._allowed_bytes, wanted_bytes)
        self._move_state_out(self._beside_bytes + wanted_bytes)

    def require(self, least_bytes: int) -> None:
        self._free(self._beside_bytes + least_bytes)
        self._allowed_bytes = max(self._allowed_bytes, least_bytes)

    def commit(self, source: Analysed, ledger: Ledger, fitted: FittedGraph | None) -> None:
        peak = source.peak_bytes if fitted is None else source.with_overheads(fitted.peak_bytes)
        self._free(self._beside_bytes + peak)  # Under "min", no limit has held it.
        self._most_bytes = max(self._most_bytes, self._beside_bytes + peak)
        if step := source.facts.step:
            kept = step.saved_bytes if fitted is None else peak
            self._graph.nbytes = kept if ledger.is_whole(source) else ledger.used_bytes

    def _beside(self, source: Analysed, ledger: Ledger, need: int | None = None) -> int:
        """All else on the device that is not model state."""
        results = source.caller_bytes if isinstance(source, Trace) and ledger.is_whole(source) else 0
        results = results * need // max(source.peak_bytes, 1) if need else results
        earlier = sum(each.nbytes for each in self._earlier)
        return self._buffer_bytes + self._input_bytes + earlier + results + ledger.used_bytes

    def _free_bytes(self, beside_bytes: int) -> int:
        return self._device.nbytes - self._choice.timeline.beside({Use.INPUTS: beside_bytes}).peak_bytes()

    def _least_state_bytes(self) -> int:
        return int(self._choice.table.least_device_bytes(self._host.nbytes, self._choice.layout))

    def _move_state_out(self, wanted: int) -> None:
        """Until `wanted` bytes are free, or as many as can be."""
        if self._free_bytes(wanted) >= 0:
            return
        state, now = max(self._device.nbytes - wanted, self._least_state_bytes()), self._choice
        if state < now.device_bytes:
            choice = next(now.table.curve(state, self._host.nbytes, now.compute_seconds, now.layout)).choice
            self._engine.rearrange(choice.layout)
            self._choice = choice

    def _free(self, needed: int) -> None:
        if (
            self._free_bytes(needed) < 0
            and (minimum := self._least_state_bytes() + needed) > self._device.nbytes
        ):
            raise BudgetError(
                f"The call does not fit in a {self._device}, even with all the state on the host that a "
                f"{self._host} allows. It needs {format_size(minimum)} ({minimum:,} bytes), of which "
                f"{format_size(needed)} are activations, inputs and results.",
                minimum_bytes=minimum,
            ) from None
        self._move_state_out(needed)
