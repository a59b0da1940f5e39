"""Holds each call within what plain weights, gradients and optimizer state leave of the device."""

from functools import partial
from itertools import pairwise

import torch

from snugfit.internal.devices import hardware
from snugfit.internal.memory import Memory, Task, Timeline, Use, is_fused, plain_tensors, step_memory
from snugfit.internal.planning import Analysed, Crowded, Ledger, Trace
from snugfit.internal.text import format_size
from snugfit.plugin import FittedGraph
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.problem import Setup
from snugfit_elixir_chunk._offload.room import Room
from snugfit_elixir_chunk._planning.plan import OffloadPlan, describe

_BY_MODULES = "The call runs module by module, so it cannot start again."


class ResidentDevice(Room):
    """The `SharedDevice` of a resident model. Making one moves nothing."""

    takes_calls_back = True

    def __init__(self, setup: Setup, held: Holdings) -> None:
        model, optimizer, self._setup = setup.model, setup.asked.optimizer, setup
        size = partial(_size, setup.device)
        super().__init__(sum(map(size, model.buffers())))
        self._trained = [
            (each, size(each)) for each in model.parameters() if each.requires_grad and optimizer
        ]
        self._state = {Use.WEIGHTS: sum(map(size, held.tensors)), Use.OPTIMIZER_STATE: 0}
        self._step = {Use.GRADIENTS: sum(each for _, each in self._trained), Use.OPTIMIZER_TEMPORARIES: 0}
        if optimizer is not None:
            self._state[Use.OPTIMIZER_STATE], self._step[Use.OPTIMIZER_TEMPORARIES] = _optimizer_bytes(
                setup, optimizer
            )
        self._call, self._unverified, self._can_restart = Timeline(), list[str](), False
        self._gradient_bytes = self._beside_bytes = 0

    def call_bytes(self, trace: Trace | None, input_bytes: int) -> int:
        """The most that a step's call may take. It is negative if the optimizer's step does not fit."""
        free = self._setup.limits.device.nbytes - sum(self._state.values()) - self._buffer_bytes - input_bytes
        free -= trace.caller_bytes if trace else 0
        new = trace.facts.step.gradient_bytes if trace and trace.facts.step else 0
        return free - max(self._step[Use.GRADIENTS] - new, 0) if sum(self._step.values()) <= free else -1

    @property
    def plan(self) -> OffloadPlan:
        step = Timeline().beside({**self._step, Use.INPUTS: self._beside_bytes})
        timeline, notes = self._call.then(step).beside(self._state), ["All of the state stays on the device."]
        return describe(
            timeline, self._setup.device, 1, self._setup.limits.device.nbytes, self._unverified, notes
        )

    def start_call(self, input_bytes: int) -> None:
        super().start_call(input_bytes)
        self._gradient_bytes = sum(size for weight, size in self._trained if weight.grad is not None)

    def available_bytes(self, source: Analysed, ledger: Ledger, need: int | None) -> int:
        """The call counts the gradients that it makes. Those that exist are beside it."""
        self._note_need(source, need)
        free = self._free_bytes(beside := self._beside(source, ledger, need))
        is_known = ledger.is_whole(source)
        self._make_way(beside, min(need or source.peak_bytes, free) if is_known else free)
        return free

    def _make_way(self, beside_bytes: int, call_bytes: int) -> None:
        self._setup.neighbours.make_way(
            self._setup.limits.device.nbytes - self._free_bytes(beside_bytes) + call_bytes
        )

    def _free_bytes(self, beside_bytes: int) -> int:
        return (
            self._setup.limits.device.nbytes - sum(self._state.values()) - self._gradient_bytes - beside_bytes
        )

    def offer(self, source: Analysed, ledger: Ledger, wanted_bytes: int) -> None:
        self._beside_bytes = self._beside(source, ledger)
        self._can_restart = ledger.is_whole(source) or ledger.can_take_back

    def require(self, least_bytes: int) -> None:
        if (excess := least_bytes - self._free_bytes(self._beside_bytes)) > 0:
            minimum = (limit := self._setup.limits.device).nbytes + excess
            refusal = Crowded(
                f"The call does not fit in a {limit}, beside all of the model's state. That needs "
                f"{format_size(minimum)} ({minimum:,} bytes).",
                minimum_bytes=minimum,
            )
            raise (refusal if self._can_restart else refusal.for_good(_BY_MODULES)) from None

    def commit(self, source: Analysed, ledger: Ledger, fitted: FittedGraph | None) -> None:
        self.require(peak := self._note_run(source, ledger, fitted))
        self._make_way(self._beside_bytes, peak)
        held = {Use.ACTIVATIONS: peak, Use.INPUTS: self._beside_bytes, Use.GRADIENTS: self._gradient_bytes}
        if sum(held.values()) >= self._call.peak_bytes():
            seconds = source.seconds if fitted is None else fitted.seconds
            wait = getattr(fitted and fitted.account, "wait_seconds", 0.0)
            call = Timeline([Task(seconds)], wait_seconds=wait).beside(held)
            self._call = call.beside({Use.ACTIVATIONS: fitted.host_bytes if fitted else 0}, Memory.HOST)
            self._unverified = source.unverified if isinstance(source, Trace) else self._unverified


def _size(device: torch.device, tensor: torch.Tensor) -> int:
    return sum(hardware(device).rounded(each.numel() * each.itemsize) for each in plain_tensors(tensor))


def _optimizer_bytes(setup: Setup, optimizer: torch.optim.Optimizer) -> tuple[int, int]:
    """Its state, and the temporaries of its step. On a card torch makes those of all weights at once."""
    here, found = hardware(setup.device), list(step_memory(optimizer).values())
    # State is at most a few tensors for each weight, and the allocator rounds each.
    state = sum(size + 3 * (here.rounded(size) - size) for size, *_ in found)
    temporaries, groups = [here.rounded(each.temporary_bytes) for each in found], optimizer.param_groups
    if is_fused(optimizer):
        return state, 0
    if setup.device.type == "cuda" or any(group.get("foreach") for group in groups):
        return state, sum(temporaries)
    return state, max(map(sum, pairwise([0, *temporaries])), default=0)
