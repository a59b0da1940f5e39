"""Holds each call within what the model state leaves of the device, and moves state out and back."""

from collections import deque

from snugfit import BudgetError
from snugfit.internal.memory import Memory, Use
from snugfit.internal.planning import Analysed, Ledger, Trace
from snugfit.internal.text import format_size
from snugfit.plugin import FittedGraph
from snugfit_elixir_chunk._offload.copies import Copies
from snugfit_elixir_chunk._offload.room import LiveGraph, Room
from snugfit_elixir_chunk._planning.choice import Division, OffloadProblem
from snugfit_elixir_chunk._planning.plan import OffloadPlan, describe, notes_on
from snugfit_elixir_chunk._planning.search import Choice
from snugfit_elixir_chunk._runtime.engine import Engine

# Moving state takes seconds. So evaluation, which chunks cheaply, claims only this much unless it must.
_SHARE_WITHOUT_GRADIENTS = 0.25
# State comes back after so many calls that leave room for it, and only if the step is then this much faster.
_PATIENCE, _WORTHWHILE = 8, 0.97


class OffloadedDevice(Room):
    """The `SharedDevice` of an offloaded model."""

    takes_calls_back = True
    """Until a call has succeeded: the state may have been offloaded only for one that is then refused."""
    has_run_a_part = False
    """Of the latest call. If not, a refusal has left everything as it was."""

    def __init__(
        self,
        engine: Engine,
        problem: OffloadProblem,
        division: Division,
        trace: Trace | None,
        buffer_bytes: int,
    ) -> None:
        super().__init__(buffer_bytes)
        self._copies = Copies(engine, division.choice.table.chunks_together)
        self._engine, self._device, self._host = engine, problem.device, problem.host
        self._choice, self._example, self._step_bytes = (
            division.choice,
            division.activations,
            problem.step_bytes,
        )
        self._table = division.choice.table
        """The layouts that state may leave for. Oversize weights go only once a call has required it."""
        self._unverified, self._beside_bytes = trace.unverified if trace else [], 0
        self._most_bytes = problem.other_bytes + max(self._example.nbytes, self._step_bytes)
        self._allowed_bytes, self._chunked_share = self._device.nbytes, 1.0
        if trace and self._example.is_chunked:
            self._allowed_bytes = self._example.nbytes
            self._chunked_share = self._allowed_bytes / max(trace.peak_bytes, 1)
        self._host_bytes, self._seconds = self._example.host_bytes, self._choice.compute_seconds
        self._wishes, self._has_come_back = deque([self._most_bytes], _PATIENCE), False
        """What the latest calls would have liked to have. One that said nothing takes all that there was."""

    def start_call(self, input_bytes: int) -> None:
        super().start_call(input_bytes)
        self.has_run_a_part = False
        self._wishes[-1] = self._wishes[-1] or self._free_bytes(0)
        if len(self._wishes) == self._wishes.maxlen and not self.waiting_bytes:
            self._move_state_back(max(*self._wishes, self._beside_bytes + self._step_bytes))
            self._wishes.clear()
        self._wishes.append(0)

    def end_call(self) -> LiveGraph:
        self.takes_calls_back = False
        return super().end_call()

    @property
    def plan(self) -> OffloadPlan:
        timeline = self._choice.with_waiting(self._example.wait_seconds).beside(
            {Use.ACTIVATIONS: self._most_bytes}
        )
        timeline = timeline.beside({Use.ACTIVATIONS: self._host_bytes}, Memory.HOST)
        where = self._engine.lanes.device, self._engine.ranks.size, self._device.nbytes
        return describe(
            timeline, *where, self._unverified, [*notes_on(self._choice.layout), *self._example.notes]
        )

    @property
    def state_bytes(self) -> int:
        """What the model holds on the device between calls."""
        return self._choice.device_bytes + self._buffer_bytes

    def available_bytes(self, source: Analysed, ledger: Ledger, need: int | None) -> int:
        self._note_need(source, need)
        free = self._free_bytes(beside := self._beside(source, ledger, need))
        if need is not None and need <= free:
            self._wish(beside + need)
        return min(free, self._allowed_bytes) if ledger.is_whole(source) else free

    def offer(self, source: Analysed, ledger: Ledger, wanted_bytes: int) -> None:
        self._beside_bytes = self._beside(source, ledger)
        if not source.differentiable:
            wanted_bytes = min(wanted_bytes, int(_SHARE_WITHOUT_GRADIENTS * self._device.nbytes))
        elif ledger.is_whole(source):
            wanted_bytes = int(wanted_bytes * self._chunked_share)
            self._allowed_bytes = max(self._allowed_bytes, wanted_bytes)
        self._seconds = source.seconds if ledger.is_whole(source) else self._seconds
        self._move_state_out(self._beside_bytes + wanted_bytes)

    def require(self, least_bytes: int) -> None:
        self._free(self._beside_bytes + least_bytes)
        self._allowed_bytes = max(self._allowed_bytes, least_bytes)

    def commit(self, source: Analysed, ledger: Ledger, fitted: FittedGraph | None) -> None:
        peak = self._note_run(source, ledger, fitted)
        counted = self._copies.most_bytes(source)
        self._beside_bytes += self._copies.most_bytes(source, fitted) - counted
        self._free(self._beside_bytes + peak)  # Under "min", no limit has held it.
        self._most_bytes, self.has_run_a_part = max(self._most_bytes, self._beside_bytes + peak), True
        self._host_bytes = max(self._host_bytes, fitted.host_bytes if fitted else 0)

    def _beside(self, source: Analysed, ledger: Ledger, need: int | None = None) -> int:
        return super()._beside(source, ledger, need) + self._copies.most_bytes(source)

    def _wish(self, size: int) -> None:
        self._wishes[-1] = max(self._wishes[-1], size)

    def _free_bytes(self, beside_bytes: int) -> int:
        return self._device.nbytes - self._choice.timeline.beside({Use.INPUTS: beside_bytes}).peak_bytes()

    def _least_state_bytes(self) -> int:
        return int(self._table.least_device_bytes(self._host.nbytes, self._choice.layout))

    def _move_state_out(self, wanted: int) -> None:
        """Until `wanted` bytes are free, or as many as can be."""
        self._wish(wanted := max(wanted, self._beside_bytes + self._step_bytes))
        if self._free_bytes(wanted) >= 0:
            return
        state, now = max(self._device.nbytes - wanted, self._least_state_bytes()), self._choice
        if state < now.device_bytes:
            self._change_to(
                next(self._table.curve(state, self._host.nbytes, self._seconds, now.layout)).choice
            )
            if self._has_come_back:  # That was too early, so the next time waits twice as long.
                self._wishes, self._has_come_back = deque(self._wishes, 2 * (self._wishes.maxlen or 1)), False

    def _move_state_back(self, wanted: int) -> None:
        now = Choice(self._choice.table, self._choice.index, self._seconds)
        if (state := self._device.nbytes - wanted) > now.device_bytes:
            best = next(now.table.curve(state, self._host.nbytes, self._seconds))
            if best.seconds < _WORTHWHILE * now.timeline.seconds:
                self._change_to(best.choice)
                self._most_bytes, self._has_come_back = wanted, True

    def _change_to(self, choice: Choice) -> None:
        self._engine.rearrange(choice.layout)
        self._choice, self._table = choice, choice.table.allowing_oversize(bool(choice.layout.oversize_bytes))

    def _free(self, needed: int) -> None:
        if self._free_bytes(needed) < 0 and self._least_state_bytes() + needed > self._device.nbytes:
            table = self._table.allowing_oversize()
            minimum = int(table.least_device_bytes(self._host.nbytes, self._choice.layout)) + needed
            self._refuse_unless_within(minimum, needed)
            self._table = table
        self._move_state_out(needed)

    def _refuse_unless_within(self, minimum: int, needed: int) -> None:
        if minimum > self._device.nbytes:
            raise BudgetError(
                f"The call does not fit in a {self._device}, even with all the state on the host that a "
                f"{self._host} allows. It needs {format_size(minimum)} ({minimum:,} bytes), of which "
                f"{format_size(needed)} are activations, inputs and results.",
                minimum_bytes=minimum,
            ) from None
