"""What fitting makes of a graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import fx

from snugfit._sizes.conditions import Values

NEAR_MINIMUM = 1.02
"""The budget "min" allows a peak of this many times the smallest."""


@dataclass(frozen=True)
class LoopSummary:
    """One loop of a plan, for its table."""

    module: str
    extent: int
    chunk: int
    peak_bytes: int
    seconds: float
    start_seconds: float | None = None
    """Where it lies on the plan's `timeline`."""


class SymbolicGraph(NamedTuple):
    """A graph whose sizes are symbols, and the values at which it is planned."""

    graph: fx.Graph
    values: Values


class AtSizes(Protocol):
    """Runs a plan for a `SymbolicGraph` at other values."""

    @property
    def guesses(self) -> Sequence[str]:
        """Its own conditions on late symbols."""

    def bound(self, values: Values) -> tuple[Values, int] | None:
        """What its code is to run with, and a bound on its peak. None if it does not serve these values."""

    def exactly(self, values: Values) -> FittedGraph:
        """With the figures for what `bound` gave."""


@dataclass(frozen=True)
class FittedGraph:
    """A graph with the inputs, outputs and results of the one given, and a lower peak."""

    module: fx.GraphModule
    peak_bytes: int
    seconds: float
    loops: Sequence[LoopSummary] = ()
    structure: object = None
    """Whatever lets the provider fit a similar graph with no search. It must hold no tensor."""
    notes: Sequence[str] = ()
    """Sentences for the plan's table."""
    listing: str | None = None
    """The Python that runs, where `module.code` only calls it."""
    timeline: Sequence[tuple[float, int]] = ()
    """For the picture: the seconds and the peak bytes of each step, in order. The highest is `peak_bytes`."""
    forward_seconds: float | None = None
    """In a training step: where on `timeline` the call returns."""
    unknown: Sequence[fx.Node] = ()
    """Calls whose workspace is not in `peak_bytes`. A rewrite may have put one in."""
    at_sizes: AtSizes | None = None
    """Set by snugfit's own planner, where the plan serves other sizes too."""
    host_bytes: int = 0
    """The most that it keeps on the host at once."""
    fetches: Collection[frozenset[int]] = ()
    """The positions of the offloaded inputs that it needs on the device together."""
    recomputed: int = 0
    """How many operators of a training step run a second time."""
    account: object = None
    """Set by snugfit's own planner, for the picture: what the bytes of `timeline` are for."""
