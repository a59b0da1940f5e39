"""The calls whose backward passes are still to come."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from snugfit.internal.calls import Sealed
from snugfit.internal.text import format_size, warn
from snugfit_autoparallel._torch_private import backward_pass_number


@dataclass(eq=False)
class Waiting:
    passes_before: int
    saved_bytes: int = 0
    short_bytes: int = 0
    """How far over the budget its backward pass may go, if gradients have come meanwhile."""
    latest_pass: int | None = None


class WaitingCalls(Sealed):
    def __init__(self) -> None:
        self._calls, self._passes = weakref.WeakSet[Waiting](), 0
        self.running, self._has_noticed = Waiting(0), False
        self.share_gradients = False
        """A backward pass has come between a call and its own, as under `retain_graph` or for a sum of two
        calls' losses. It leaves gradients that the call did not start with."""

    @property
    def saved_bytes(self) -> int:
        return sum(each.saved_bytes for each in self._calls)

    def start_call(self) -> None:
        self.running = Waiting(self._passes)

    def end_call(self, nodes: Iterable[Any]) -> None:
        """`nodes` are autograd's for its results. They keep it waiting for as long as they live."""
        self._calls.add(self.running)
        for node in nodes:
            node.register_prehook(partial(self._begin_backward, self.running))
        self.start_call()

    def _begin_backward(self, call: Waiting, _: object) -> None:
        if call.latest_pass == (number := backward_pass_number()):
            return
        if self._passes > call.passes_before and not self._has_noticed:
            self._has_noticed = self.share_gradients = True
            if call.short_bytes > 0:
                warn(
                    f"This backward pass may take {format_size(call.short_bytes)} more than the "
                    "device_budget, because an earlier one has left gradients that its plan did not expect. "
                    "Later calls are planned with room for them, if that fits."
                )
        call.saved_bytes, call.latest_pass, self._passes = 0, number, self._passes + 1
