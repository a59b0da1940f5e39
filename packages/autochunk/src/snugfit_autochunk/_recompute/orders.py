"""The best order of a joint graph's operations for a budget, over all the ways to cut it into segments."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from snugfit.internal.graphs import NEAR_MINIMUM
from snugfit_autochunk._recompute.chain import Chain, Link, Visit
from snugfit_autochunk._recompute.cuts import segmentations
from snugfit_autochunk._recompute.segments import Segment, mark_decisions, signature
from snugfit_autochunk._recompute.windows import Window, Windows
from snugfit_autochunk._search.decisions import LoopEnds
from snugfit_autochunk._search.program import Operation, Program
from snugfit_autochunk._search.select import Catalogue

# A budget is between this many cells and twice as many. Each segment that is kept can waste one.
_CELLS = 4096


@dataclass(frozen=True)
class Order:
    steps: Sequence[int]
    """Positions in the program."""
    loop_ends: LoopEnds
    seconds: float


class Orders:
    def __init__(self, catalogue: Catalogue, early: bool) -> None:
        """`early`: the last segment's backward pass does not wait for the caller."""
        self._program, self._chains = catalogue.program, list[tuple[list[Segment], list[Link]]]()
        mark_decisions(self._program)
        made: dict[Hashable, Windows] = {}
        for segments in segmentations(self._program):
            links = []
            for segment in segments:
                key = signature(self._program, segment)
                if key not in made:
                    made[key] = Windows(catalogue, segment, merged=early and segment is segments[-1])
                revisit = segment.beside_backward + sum(map(self._program.size, segment.gradients_in))
                besides = segment.beside_first, revisit, segment.beside_backward
                links.append(Link(made[key].saved_sets, made[key].passing, *besides))
            self._chains.append((segments, links))

    def fastest(self, budget: int) -> Order | None:
        cell_bytes = _cell_bytes(budget)
        cells = budget // cell_bytes
        # Searching a window can only make a chain slower, so a stale figure is a lower bound.
        bounds = [0.0] * len(self._chains)
        while (best := min(bounds)) < math.inf:
            at = bounds.index(best)
            segments, links = self._chains[at]
            chain = Chain(links, cell_bytes, cells)
            bounds[at] = float(chain.seconds[cells])
            if bounds[at] == min(bounds) < math.inf and _all_known(visits := chain.visits(cells)):
                return _order(self._program, segments, visits, bounds[at])
        return None

    def smallest(self) -> Order:
        """The fastest within 2% of the smallest budget."""
        bounds = [1] * len(self._chains)
        everything = sum(
            known.allocated_bytes + known.cost.temporary_bytes for known in self._program.facts.nodes.values()
        )
        ceilings = [2 * everything + _CELLS] * len(self._chains)
        while True:
            at = bounds.index(min(bounds))
            cell_bytes = _cell_bytes(ceilings[at])
            chain = Chain(self._chains[at][1], cell_bytes, ceilings[at] // cell_bytes)
            if not np.isfinite(chain.seconds[-1]):
                bounds[at], ceilings[at] = ceilings[at], 2 * ceilings[at]
                continue
            cells = int(np.isfinite(chain.seconds).argmax())
            if cells < _CELLS // 4 and cell_bytes > 1:
                ceilings[at] = 2 * (cells + 1) * cell_bytes
                continue
            bounds[at] = cells * cell_bytes
            if bounds[at] == min(bounds) and _all_known(visits := chain.visits(cells)):
                found = self.fastest(int(bounds[at] * NEAR_MINIMUM))
                return found or _order(
                    self._program, self._chains[at][0], visits, float(chain.seconds[cells])
                )


def _cell_bytes(budget: int) -> int:
    return 1 << max((budget // _CELLS).bit_length() - 1, 0)


def _all_known(visits: Sequence[Visit]) -> bool:
    """Searches the windows that were not."""
    unknown = [w for each in visits if not (w := cast(Window, each.window)).is_known(each.limit_bytes)]
    for window in unknown:
        window.search()
    return not unknown


def _order(program: Program, segments: Sequence[Segment], visits: Sequence[Visit], seconds: float) -> Order:
    steps: list[Operation] = []
    structure = {}
    for visit in visits:
        window, operations = cast(Window, visit.window), segments[visit.segment].operations
        for edge in window.loops(visit.limit_bytes):
            structure[0, len(steps) + edge.end] = frozenset([edge.use.axis])
        steps += [operations[at] for at in window.positions]
    places = {step: at for at, step in enumerate(program.operations)}
    return Order([places[step] for step in steps], structure, seconds)
