"""Divides the device budget between the model state and the activations."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snugfit import BudgetError
from snugfit.internal.memory import Curve, Point, combined
from snugfit.internal.text import format_size
from snugfit_elixir_chunk._planning.budgets import Limit
from snugfit_elixir_chunk._planning.search import Choice, Table

# Planning loops takes seconds, and its times are predictions: a small gain is not worth either.
_CROWDED_SHARE, _WORTHWHILE_SHARE, _WORTHWHILE_SECONDS = 0.25, 0.05, 0.02
# Less than this share of their bytes is not worth planning the activations again.
_LESS = 0.8
# A plan also has fused kernels, which were predicted to save up to a fifth of a language model's step.
_FUSED_SHARE = 0.8


@dataclass(frozen=True)
class Activations:
    nbytes: int
    seconds: float
    is_chunked: bool = False
    notes: Sequence[str] = ()
    host_bytes: int = 0
    wait_seconds: float = 0.0


@dataclass(frozen=True)
class Division:
    choice: Choice
    activations: Activations


@dataclass(frozen=True)
class OffloadProblem:
    tables: Sequence[Table]
    device: Limit
    host: Limit
    other_bytes: int
    """Buffers, inputs and the room for results."""
    as_asked: Callable[[], Activations]
    """The example call as it would run with the device to itself."""
    fit: Callable[[int], Activations]
    """The example call within so many bytes, or a `BudgetError`."""
    curve: Callable[[int], Curve[None]]
    """What `fit` is likely to give, from so many bytes down."""
    step_bytes: int = 0
    """What an optimizer's own step needs on the device, once the activations have gone."""

    def solve(self) -> Division:
        state = min(table.least_device_bytes(self.host.nbytes) for table in self.tables)
        most = self.device.nbytes - self.other_bytes - int(state)
        first = self.as_asked()
        try:
            first = first if first.nbytes <= most else self.fit(max(most, 1))
        except BudgetError as error:
            raise self._refusal(int(state), error) from None
        if (best := self._with(first).within(self.device.nbytes)) is None:
            raise self._refusal(int(state), BudgetError("", minimum_bytes=first.nbytes))
        return (self._with_less(best) or best).choice

    def _with_less(self, best: Point[Division]) -> Point[Division] | None:
        """A part of the activations' bytes may serve the state better, even if they need not be chunked."""
        activations, budget = best.choice.activations, self.device.nbytes
        gain = max(_WORTHWHILE_SHARE * best.seconds, _WORTHWHILE_SECONDS)
        if best.choice.choice.is_on_device or activations.nbytes < _CROWDED_SHARE * budget:
            return None
        ideal = Activations(0, activations.seconds * (1 if activations.is_chunked else _FUSED_SHARE))
        if (hope := self._with(ideal).within(budget)) is None or hope.seconds + gain > best.seconds:
            return None
        curve = self.curve(int(_LESS * activations.nbytes))
        found = combined(
            curve, lambda each: self._with(Activations(each.nbytes, each.seconds)), budget, gain, best
        )
        if found is None or found.seconds + gain > best.seconds:
            return None
        try:
            found = self._with(self.fit(found.choice.activations.nbytes)).within(budget)
        except BudgetError:
            return None
        return found if found and found.seconds + gain <= best.seconds else None

    def _with(self, activations: Activations) -> Curve[Division]:
        """The state's curve, with all else that the device holds."""
        most, beside = (
            self.device.nbytes - self.other_bytes,
            self.other_bytes + max(activations.nbytes, self.step_bytes),
        )
        curves = (table.curve(most, self.host.nbytes, activations.seconds) for table in self.tables)
        points = heapq.merge(*curves, key=lambda each: each.seconds)
        return Curve(
            Point(size + beside, seconds, Division(choice, activations)) for size, seconds, choice in points
        )

    def _refusal(self, state: int, cause: BudgetError) -> BudgetError:
        activations = max(cause.minimum_bytes or 0, self.step_bytes)
        purpose = "the optimizer's step" if activations == self.step_bytes > 0 else "activations"
        device = state + activations + self.other_bytes
        for_state = self.device.nbytes - activations - self.other_bytes
        host = min(table.least_host_bytes(for_state) for table in self.tables)
        for_device = (
            f"{format_size(device)} ({device:,} bytes): {format_size(state)} of model state and its cache, "
            f"{format_size(activations)} of {purpose}, and {format_size(self.other_bytes)} of buffers, "
            "inputs and results."
        )
        start = f"The model does not fit in a {self.device} and a {self.host}."
        if math.isinf(host):
            message = f"{start} The smallest device_budget that works is {for_device}{self.device.hint}"
            return BudgetError(message, minimum_bytes=device)
        return BudgetError(
            f"{start} The smallest host_budget that works is {format_size(int(host))} ({int(host):,} bytes)."
            f"{self.host.hint} Or raise device_budget to {for_device}",
            minimum_bytes=int(host),
        )
