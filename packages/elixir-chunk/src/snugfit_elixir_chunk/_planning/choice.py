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
_CROWDED_SHARE, _WORTHWHILE = 0.25, 0.9
_MOST_HALVINGS = 3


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
        for _ in range(_MOST_HALVINGS):
            is_slowed = best.activations.seconds < _WORTHWHILE * best.choice.seconds
            if not is_slowed or best.activations.nbytes < _CROWDED_SHARE * self.device.nbytes:
                break
            # With the state in the room that it gives up and no cost of its own, could half gain enough?
            half = best.activations.nbytes // 2
            if not self._beats(Activations(half, best.activations.seconds), best):
                break
            try:
                other = self._beats(self.fit(half), best)
            except BudgetError:
                break
            if other is None:
                break
            best = other
        return best

    def _beats(self, activations: Activations, best: Division) -> Division | None:
        other = self._with(activations)
        return other if other and other.choice.seconds < _WORTHWHILE * best.choice.seconds else None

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
