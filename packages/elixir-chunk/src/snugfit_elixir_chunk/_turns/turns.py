"""Decides whose weights are on the device.

A model's turn lasts until another needs its room. So models that fit together never move, and one that is
called many times in a row, such as a denoiser, has all that the budget leaves of the device.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.planning import tensors_in
from snugfit.internal.text import format_size
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.problem import Setup
from snugfit_elixir_chunk._planning.budgets import Limits
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._turns.between import OwnTensors
from snugfit_elixir_chunk._turns.rehearsal import Rehearsal

BETWEEN = "the tensors between the calls"


class Participant(Protocol):
    name: str
    setup: Setup
    scalar_bytes: int
    is_awake: bool

    @property
    def device_bytes(self) -> int: ...

    def count(self) -> None: ...

    def rest(self) -> None: ...

    def wake(self) -> None: ...


class Turns(Sealed):
    def __init__(self, device: torch.device, ranks: Ranks, limits: Limits) -> None:
        self.device, self.ranks, self.limits, self.budget_bytes = device, ranks, limits, limits.device.nbytes
        self.own, self.lock = OwnTensors(device, self._make_room), threading.RLock()
        self.members: list[Participant] = []
        """The one whose turn was longest ago comes first."""
        self.running: Participant | None = None
        self.rehearsal: Rehearsal | None = None

    def run(self, member: Participant, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        with self.lock:
            if self.running is member:
                return function(*args, **kwargs)
            if self.running is not None:
                raise SnugfitError(
                    f"{self.running.name!r} calls {member.name!r}, so they cannot take turns. Make one a "
                    "submodule of the other, and fit only the outer one."
                )
            is_watched = self.own.is_watching
            with self.own.paused():
                self.running = member
                try:
                    if self.rehearsal is not None:
                        member.rest()
                        result = self.rehearsal.answer(
                            member.name, member.setup, Call(function, args, kwargs)
                        )
                    else:
                        self._begin(member, is_watched)
                        result = run(function, args, kwargs)
                finally:
                    self.running = None
                self.own.add(tensors_in([result]))
                return result

    def _begin(self, member: Participant, is_watched: bool) -> None:
        """Looking at every weight takes milliseconds, so calls in a row inside one block do not."""
        if not is_watched:
            self.look_again()
        if not member.is_awake or member is not self.members[-1]:
            self.members.append(self.members.pop(self.members.index(member)))
            member.wake()

    def look_again(self) -> None:
        """After code that may have changed any of the models."""
        for member in self.members:
            member.count()
            member.is_awake = False

    def held_bytes(self, member: Participant | None, inputs: Sequence[torch.Tensor]) -> int:
        return self.own.nbytes(inputs) + sum(x.scalar_bytes for x in self.members if x is not member)

    def make_way(self, member: Participant | None, nbytes: int | None) -> None:
        """The others rest until they leave that much, or with None, until all have left."""
        others = [each for each in self.members if each is not member and each.device_bytes]
        while others and (nbytes is None or nbytes + sum(x.device_bytes for x in others) > self.budget_bytes):
            others.pop(0).rest()

    def _make_room(self, nbytes: int) -> None:
        needed = self.held_bytes(None, ()) + nbytes
        if self.rehearsal is not None:
            self.rehearsal.note(BETWEEN, needed)
        elif needed > self.budget_bytes:
            raise BudgetError(
                f"A {self.limits.device} cannot hold {BETWEEN}. They need at least {format_size(needed)}.",
                minimum_bytes=needed,
            )
        else:
            self.make_way(None, needed)
