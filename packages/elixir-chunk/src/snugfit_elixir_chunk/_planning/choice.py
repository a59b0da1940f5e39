"""Divides the device budget between the model state and the activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snugfit import BudgetError
from snugfit._sizes import format_size
from snugfit_elixir_chunk._planning.budgets import Limit
from snugfit_elixir_chunk._planning.search import Choice, Table

# Planning loops takes seconds, and its times are predictions: a small gain is not worth either.
_CROWDED_SHARE, _WORTHWHILE_SHARE, _WORTHWHILE_SECONDS = 0.25, 0.05, 0.02
_SHARES, _MOST_TRIES = (0.5, 0.8), 3
# A plan also has fused kernels, which were predicted to save up to a fifth of a language model's step.
_FUSED_SHARE = 0.8


@dataclass(frozen=True)
class Activations:
    nbytes: int
    seconds: float
    is_chunked: bool = False
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Division:
    table: Table
    choice: Choice
    activations: Activations


@dataclass(frozen=True)
class Problem:
    tables: Sequence[Table]
    device: Limit
    host: Limit
    other_bytes: int
    """Buffers, inputs and the room for results."""
    as_asked: Callable[[], Activations]
    """The example call as it would run with the device to itself."""
    fit: Callable[[int], Activations]
    """The example call within so many bytes, or a `BudgetError`."""

    def solve(self) -> Division:
        state = min(table.least_device_bytes(self.host.nbytes) for table in self.tables)
        most = self.device.nbytes - self.other_bytes - int(state)
        first = self.as_asked()
        try:
            first = first if first.nbytes <= most else self.fit(max(most, 1))
        except BudgetError as error:
            raise self._refusal(int(state), error) from None
        if (best := self._with(first)) is None:
            raise self._refusal(int(state), BudgetError("", minimum_bytes=first.nbytes))
        shares = list(_SHARES)
        for _ in range(_MOST_TRIES):
            if other := self._with_less(best, shares[0]):
                best = other
            elif not (shares := shares[1:]):
                break
        return best

    def _with_less(self, best: Division, share: float) -> Division | None:
        """A part of the activations' room may serve the state better, even if they need not be chunked."""
        activations, seconds = best.activations, best.choice.seconds
        if not best.choice.host_bytes or activations.nbytes < _CROWDED_SHARE * self.device.nbytes:
            return None
        less = int(share * activations.nbytes)
        goal = seconds - max(_WORTHWHILE_SHARE * seconds, _WORTHWHILE_SECONDS)
        hope = self._with(
            Activations(less, activations.seconds * (1 if activations.is_chunked else _FUSED_SHARE))
        )
        if hope is None or hope.choice.seconds > goal:
            return None
        try:
            other = self._with(self.fit(less))
        except BudgetError:
            return None
        return other if other and other.choice.seconds <= goal else None

    def _with(self, activations: Activations) -> Division | None:
        room = self.device.nbytes - self.other_bytes - activations.nbytes
        choices = (
            (table, table.fastest(room, self.host.nbytes, activations.seconds)) for table in self.tables
        )
        found = [Division(table, choice, activations) for table, choice in choices if choice]
        return min(found, key=lambda each: each.choice.seconds, default=None)

    def _refusal(self, state: int, cause: BudgetError) -> BudgetError:
        activations = cause.minimum_bytes or 0
        device = state + activations + self.other_bytes
        room = self.device.nbytes - activations - self.other_bytes
        host = min(table.least_host_bytes(room) for table in self.tables)
        for_device = (
            f"{format_size(device)} ({device:,} bytes): {format_size(state)} of model state and its cache, "
            f"{format_size(activations)} of activations, and {format_size(self.other_bytes)} of buffers, "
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
