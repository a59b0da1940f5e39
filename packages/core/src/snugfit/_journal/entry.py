"""What one call did."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import torch

from snugfit._graph.fitted import FittedGraph, LoopSummary
from snugfit._journal.peaks import window_on
from snugfit._meter import CountedWindow


class Way(Enum):
    AS_IT_IS = "as it is"
    PLANNED = "planned"
    IN_PARTS = "in parts"
    BY_MODULES = "module by module"
    UNBUDGETED = "with no budget"


@dataclass
class CallEntry:
    """A call that runs in parts or module by module has many graphs. The figures are the largest one's."""

    way: Way | None = None
    reason: str = ""
    """Why it did not run as one graph."""
    device: torch.device | None = None
    window: CountedWindow | None = None
    may_train: bool = False
    graphs: int = 0
    planned_graphs: int = 0
    eager_bytes: int = 0
    peak_bytes: int = 0
    is_bound: bool = False
    """Those two are for a larger call, whose analysis served this one."""
    loops: Sequence[LoopSummary] = ()
    recomputed: int = 0
    host_bytes: int = 0

    def goes(self, way: Way, reason: str = "") -> None:
        """The outermost decision stands: a module's own does not change that of `generate`."""
        if self.way is None:
            self.way, self.reason = way, reason

    def start(self, device: torch.device, may_train: bool) -> None:
        self.may_train |= may_train
        if self.device is None:
            self.device, self.window = device, window_on(device)

    def note_graph(self, eager_bytes: int, peak_bytes: int, fitted: FittedGraph | None) -> None:
        """One that has a plan says more than a larger one that has none."""
        is_largest = (fitted is not None, eager_bytes) >= (self.planned_graphs > 0, self.eager_bytes)
        self.graphs, self.planned_graphs = self.graphs + 1, self.planned_graphs + (fitted is not None)
        if is_largest:
            self.eager_bytes, self.peak_bytes = eager_bytes, peak_bytes
        if is_largest and fitted is not None:
            self.loops, self.recomputed, self.host_bytes = fitted.loops, fitted.recomputed, fitted.host_bytes
