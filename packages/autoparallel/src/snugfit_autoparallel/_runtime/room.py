"""What a rank's state leaves of its device for a call."""

import socket
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from snugfit import BudgetError
from snugfit.internal.calls import Sealed
from snugfit.internal.devices import hardware
from snugfit.internal.planning import USABLE, Analysed, DeviceOptions, HostBudget, tensors_in
from snugfit.internal.ranks import Channel, local_of
from snugfit.internal.text import format_size
from snugfit.plugin import FittedGraph
from snugfit_autoparallel._runtime.state import MeshState
from snugfit_autoparallel._runtime.waiting import WaitingCalls

# Where the state takes more of the device than this, some of it starts on the host.
_MOST_STATE = 0.9


class ShortOfRoom(BudgetError):
    """The call has not begun, so state can still make way for it."""


class MeshRoom(Sealed):
    def __init__(self, state: MeshState, asked: DeviceOptions) -> None:
        """All ranks make it together, and get the smallest of their budgets."""
        self._state, device, channel = state, state.device, Channel.current()
        released = sum(each.nbytes for each in state.parameters.model.parameters() if each.device == device)
        places = channel.collect(_place_of(device))
        sharers = 1 if channel.is_alone else places.count(places[channel.rank])
        free = hardware(device).free_bytes() // sharers + released
        self.budget_bytes = min(channel.collect(min(asked.device_bytes or int(free * USABLE), free)))
        self._host_limit = min(channel.collect(HostBudget.parse(asked.host_budget).for_activations(device)))
        self.input_bytes = self.peak_bytes = 0
        self._accumulates = False
        self.waiting = WaitingCalls()
        while (excess := state.step_bytes() - int(self.budget_bytes * _MOST_STATE)) > 0:
            # The step's temporaries and the gradient leave too.
            if not (leaving := state.leaving(excess // 2 + 1, self._host_limit)):
                break
            state.on_host += leaving
        if state.step_bytes() > self.budget_bytes:
            raise self.refusal(state.step_bytes(), can_start_again=False)

    @property
    def host_bytes(self) -> int:
        """For activations."""
        return max(self._host_limit - sum(each.host_bytes for each in self._state.placements()), 0)

    def start_call(self, tensors: Sequence[torch.Tensor]) -> None:
        own = (local_of(each) if hasattr(each, "placements") else each for each in tensors)
        device = self._state.device
        self.waiting.start_call()
        self.input_bytes = sum(hardware(device).rounded(each.nbytes) for each in own if each.device == device)

    def end_call(self, result: Any) -> None:
        self.waiting.end_call({each.grad_fn for each in tensors_in([result])} - {None})

    @property
    def serving_bytes(self) -> int:
        return self._state.serving_bytes

    def note_gradients(self) -> None:
        """As a split call begins."""
        if torch.is_grad_enabled() and not self._accumulates:
            self._accumulates = bool(self._state.with_gradients())

    def planned_gradients(self) -> list[str]:
        """Once a loop has accumulated gradients, a split call is planned beside them, there or not. One plan
        then serves all of its micro-batches."""
        expects = (self._accumulates or self.waiting.share_gradients) and torch.is_grad_enabled()
        return list(self._state.factors) if expects else self._state.with_gradients()

    def passing_bytes(self, with_gradients: Iterable[str]) -> int:
        """Those gradients, and what earlier calls have saved."""
        return self._state.gradient_bytes(with_gradients) + self.waiting.saved_bytes

    def served_gradient_bytes(self, counted: Iterable[str] = ()) -> int:
        """Other ranks' batches may give a gradient to any weight, whether or not this rank's reads it."""
        return self._state.gradient_bytes(
            set(self._state.factors).difference(counted, self._state.with_gradients())
        )

    def stop_expecting_gradients(self) -> bool:
        """Whether that leaves the call more."""
        before = self.planned_gradients()
        self._accumulates = self.waiting.share_gradients = False
        return before != self.planned_gradients()

    def held_bytes(self) -> int:
        weights, _, optimizer_state = self._state.placements()
        passing = self.passing_bytes(self._state.with_gradients())
        return weights.device_bytes + optimizer_state.device_bytes + passing + self.input_bytes

    def note_call(self, peak: int, beside: int, source: Analysed | None, fitted: FittedGraph | None) -> None:
        self.peak_bytes = max(self.peak_bytes, peak + beside, self._state.step_bytes())
        step = source and source.facts.step
        kept = getattr(fitted.account, "kept_bytes", None) if fitted else step.saved_bytes if step else None
        running, short = (
            self.waiting.running,
            peak + beside + self.served_gradient_bytes() - self.budget_bytes,
        )
        running.saved_bytes += peak if kept is None else kept
        running.short_bytes = max(running.short_bytes, short)

    def make_way(self, refusal: BudgetError) -> bool:
        """Whether any state could move to the host."""
        leaving = self._state.leaving((refusal.minimum_bytes or 0) - self.budget_bytes, self._host_limit)
        if not leaving or self.waiting.saved_bytes:
            return False
        self._state.move_to_host(leaving)
        return True

    def refusal(self, minimum: int, can_start_again: bool) -> BudgetError:
        minimum = max(minimum, self._state.step_bytes())
        state = ", ".join(
            f"{x.name} {format_size(x.device_bytes)}" for x in self._state.placements() if x.device_bytes
        )
        serving = f" Collectives that other ranks ask for take {format_size(self.serving_bytes)} more."
        return (ShortOfRoom if can_start_again else BudgetError)(
            f"The model does not fit in {format_size(self.budget_bytes)} on each device. The smallest "
            f"device_budget that works is {format_size(minimum)} ({minimum:,} bytes). "
            f"A rank's state takes: {state}.{serving * bool(self.serving_bytes)}{self.advice()}",
            minimum_bytes=minimum,
        )

    def advice(self) -> str:
        """For a refusal."""
        return (
            f" Earlier calls hold {format_size(self.waiting.saved_bytes)} for their backward passes, and "
            "would hold more in a larger device_budget. Also give fit a budget for each call."
        ) * bool(self.waiting.saved_bytes)


def _place_of(device: torch.device) -> tuple[str, str]:
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    return socket.gethostname(), card
