"""All that a search decides, as numbers. They name no node or function, so they can be stored as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from snugfit_autochunk._search.flow import AxisUse

LoopEnds = Mapping[tuple[int, int], frozenset[int]]
"""For each (order, cut) at which a loop ends: the axes of its last step that it loops over."""


class LoopDecision(NamedTuple):
    use: AxisUse
    chunk: int
    inner: Decisions | None
    """Those for its body, if that has loops of its own."""
    streams: int = 0
    """How many groups of its values stay on the host."""


class Stretch(NamedTuple):
    """The steps `start:end` of one order: plain ones, or a loop."""

    order: int
    start: int
    end: int
    loop: LoopDecision | None
    parked: Sequence[int] = ()
    """The positions of the transfers that must have happened before it."""


class Decisions(NamedTuple):
    outline: str
    """That of the program that they are for."""
    orders: Sequence[Sequence[int]]
    """Each lists operations and transfers by their positions in the program. A rematerialised one repeats."""
    stretches: Sequence[Stretch]

    @classmethod
    def from_lists(cls, lists: Any) -> Decisions:
        """From what JSON makes of them."""
        outline, orders, stretches = lists

        def loop(use: Any, chunk: int, inner: Any, streams: int) -> LoopDecision:
            return LoopDecision(AxisUse(*use), chunk, inner and cls.from_lists(inner), streams)

        made = [
            Stretch(order, start, end, own and loop(*own), parked)
            for order, start, end, own, parked in stretches
        ]
        return cls(outline, orders, made)

    @property
    def loop_ends(self) -> LoopEnds:
        """They guide the search for the same operators at other sizes."""
        return {
            (each.order, each.end): frozenset([each.loop.use.axis]) for each in self.stretches if each.loop
        }
