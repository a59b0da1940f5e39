"""The node that stands for a loop."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.memory import LoopCost, launches_in
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import in_numbers, only_numbers
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._emit.piece_size import PieceSize
from snugfit_autochunk._search.streaming import Streamed, overlapped

PIECE_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError)
"""What a meta kernel or a price raises for a piece that is empty, or shorter than its window."""
# Python is so much faster on code that it has just run.
_LATER_TRIPS = 0.8


class Loop:
    """A node's target that runs `body(start, *inputs)` for each start. The body writes into its inputs."""

    __name__ = "loop"
    piece_size: PieceSize | None = None
    """Where `chunk` is a symbol."""
    streams: Sequence[Streamed] = ()

    def __init__(self, body: fx.Graph, extent: int, chunk: int, halo: int, title: str) -> None:
        self.body, self.extent, self.chunk, self.halo, self.title = body, extent, chunk, halo, title

    @property
    def starts(self) -> range:
        return range(0, in_numbers(self.extent), in_numbers(self.chunk))

    def __call__(self, *inputs: Any) -> None:
        """Generated code has the loop written out; this serves `fx.Interpreter`."""
        for start in self.starts:
            fx.Interpreter(torch.nn.Module(), graph=self.body).run(start, *inputs)

    def samples(self) -> Counter[int]:
        """Starts that between them show every shape of piece, each with the number of trips like it."""
        starts = self.starts
        special = {
            starts[0],
            starts[-1],
            *([starts[-2]] if in_numbers(self.halo) and len(starts) > 1 else ()),
        }
        usual = [start for start in (*starts[1:2], *starts[-2:-1]) if start not in special]
        found = Counter(special)
        for start in usual[-1:]:
            found[start] = len(starts) - len(special)
        return found

    def trips(self, device: torch.device) -> Iterator[tuple[GraphFacts, int]]:
        position = next(iter(self.body.nodes))
        for start, count in sorted(self.samples().items(), reverse=True):
            NodeInfo(position).tensor_meta = start
            with only_numbers():
                facts = analyse(self.body, device)
            yield facts, count

    def cost(self, device: torch.device) -> Cost:
        trips = list(self.trips(device))
        flops, seconds = (
            sum(getattr(facts, name) * count for facts, count in trips) for name in ("flops", "seconds")
        )
        if self.streams:
            links, chunk = [0.0, 0.0], in_numbers(self.chunk)
            for each in self.streams:
                links[each.is_read] += each.link_seconds(chunk, device)
            seconds = float(overlapped(seconds, links[0], links[1], len(self.starts)))
        # With a halo, a last piece may be too short for its window.
        is_uneven = bool(in_numbers(self.halo)) or any(
            known.cost.is_uneven for known in trips[0][0].nodes.values()
        )
        launches = launches_in(trips[0][0]) * (1 + _LATER_TRIPS * (len(self.starts) - 1))
        peak = max(facts.peak_bytes for facts, _ in trips)
        return LoopCost(flops, peak, seconds, is_uneven=is_uneven, launches=launches)


def loops_in(graph: fx.Graph) -> Iterator[tuple[fx.Node, Loop]]:
    """The inner ones first."""
    for node in graph.nodes:
        if isinstance(node.target, Loop):
            yield from loops_in(node.target.body)
            yield node, node.target
