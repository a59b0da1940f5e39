"""The best order of a joint graph's operations for a budget, over all the ways to cut it into segments."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NEAR_MINIMUM
from snugfit_autochunk._recompute.chain import Chain, Link, SetTransfer, Visit
from snugfit_autochunk._recompute.cuts import segmentations
from snugfit_autochunk._recompute.segments import Segment, mark_decisions, signature, storages_in
from snugfit_autochunk._recompute.windows import Window, Windows
from snugfit_autochunk._search.decisions import LoopEnds
from snugfit_autochunk._search.parking import WORTH_MOVING
from snugfit_autochunk._search.program import Operation, Program
from snugfit_autochunk._search.select import Catalogue

# A budget is between this many cells and twice as many. Each segment that is kept can waste one.
_CELLS = 4096
# The price of a byte on the host is looked for between these multiples of the time to copy it.
_LOWEST_PRICE, _HIGHEST_PRICE, _PRICES_TRIED = 2.0**-8, 2.0**24, 8


@dataclass(frozen=True)
class Order:
    steps: Sequence[int]
    """Positions in the program."""
    loop_ends: LoopEnds
    seconds: float
    host_bytes: int


class _Segmentation(NamedTuple):
    segments: Sequence[Segment]
    windows: Sequence[Windows]
    links: Sequence[Link]


class _Solved(NamedTuple):
    seconds: float
    """With the price of the host's memory."""
    host_price_seconds: float
    visits: Sequence[Visit | SetTransfer]


class Orders:
    def __init__(self, catalogue: Catalogue, early: bool, host_bytes: int) -> None:
        """`early`: the last segment's backward pass does not wait for the caller."""
        self._program, self._chains, self._host_bytes = catalogue.program, list[_Segmentation](), host_bytes
        mark_decisions(self._program)
        made: dict[Hashable, Windows] = {}
        for segments in segmentations(self._program):
            windows = []
            for segment in segments:
                if (key := signature(self._program, segment)) not in made:
                    made[key] = Windows(catalogue, segment, early and segment is segments[-1], host_bytes > 0)
                windows.append(made[key])
            self._chains.append(_Segmentation(segments, windows, list(map(self._link, segments, windows))))
        self._may_move = any(any(each.movable) for each in made.values())

    def _link(self, segment: Segment, windows: Windows) -> Link:
        revisit = segment.beside_backward + sum(map(self._program.size, segment.gradients_in))
        besides = segment.beside_first, revisit, segment.beside_backward
        hiding = _seconds(segment.forward), _seconds(segment.backward)
        return Link(windows.saved_sets, windows.passing, *besides, hiding)

    def fastest(self, budget: int) -> Order | None:
        plain = self._fastest(budget, None, math.inf)
        to_beat = math.inf if plain is None else plain.seconds * WORTH_MOVING
        if not self._may_move or to_beat <= _seconds(self._program.operations):
            return plain
        moved = self._fastest(budget, 0.0, to_beat)
        if moved is not None and moved.host_bytes > self._host_bytes:
            moved = self._within_host(budget)
        return moved if moved is not None and moved.seconds < to_beat else plain

    def _within_host(self, budget: int) -> Order | None:
        """At the highest price, a plan keeps on the host only what it must."""
        unit = 1 / hardware(self._program.facts.device).link_bytes_per_second
        low, high = _LOWEST_PRICE * unit, _HIGHEST_PRICE * unit
        if (best := self._fastest(budget, high, math.inf)) is None or best.host_bytes > self._host_bytes:
            return None
        for _ in range(_PRICES_TRIED):
            found = self._fastest(budget, price := (low * high) ** 0.5, math.inf)
            if found is None or found.host_bytes > self._host_bytes:
                low = price
            else:
                high, best = price, min(best, found, key=lambda each: each.seconds)
        return best

    def _fastest(self, budget: int, host_price: float | None, to_beat: float) -> Order | None:
        cell_bytes = _cell_bytes(budget)
        cells = budget // cell_bytes
        # Searching a window can only make a chain slower, so a stale figure is a lower bound.
        bounds, solved = [0.0] * len(self._chains), dict[int, _Solved]()
        while (best := min(bounds)) < to_beat:
            if (at := bounds.index(best)) not in solved:
                solved[at] = _solved(Chain(self._chains[at].links, cell_bytes, cells, host_price), cells)
                bounds[at] = solved[at].seconds
            elif _all_known(solved[at].visits):
                return _order(self._program, self._chains[at], solved[at])
            else:
                solved.clear()
        return None

    def smallest(self) -> Order:
        """The fastest within 2% of the smallest budget."""
        least, order = self._smallest(0.0 if self._may_move else None)
        if order.host_bytes > self._host_bytes:
            too_small, (least, order) = least - 1, self._smallest(None)
            while least > max(too_small * NEAR_MINIMUM, too_small + 1):
                if (found := self._within_host(budget := (too_small + least) // 2)) is None:
                    too_small = budget
                else:
                    least, order = budget, found
        return self.fastest(int(least * NEAR_MINIMUM)) or order

    def _smallest(self, host_price: float | None) -> tuple[int, Order]:
        bounds = [1] * len(self._chains)
        everything = sum(
            known.allocated_bytes + known.cost.temporary_bytes for known in self._program.facts.nodes.values()
        )
        ceilings = [2 * everything + _CELLS] * len(self._chains)
        while True:
            at = bounds.index(min(bounds))
            cell_bytes = _cell_bytes(ceilings[at])
            chain = Chain(self._chains[at].links, cell_bytes, ceilings[at] // cell_bytes, host_price)
            cells = int(np.isfinite(chain.seconds).argmax())
            if not np.isfinite(chain.seconds[-1]):
                bounds[at], ceilings[at] = ceilings[at], 2 * ceilings[at]
            elif cells < _CELLS // 4 and cell_bytes > 1:
                ceilings[at] = 2 * (cells + 1) * cell_bytes
            else:
                bounds[at] = cells * cell_bytes
                if bounds[at] == min(bounds) and _all_known((solved := _solved(chain, cells)).visits):
                    return bounds[at], _order(self._program, self._chains[at], solved)
            del chain  # The next one can have its memory, which takes longer to get than to fill.


def _seconds(steps: Sequence[Operation]) -> float:
    return sum(step.facts.cost.seconds for step in steps)


def _cell_bytes(budget: int) -> int:
    return 1 << max((budget // _CELLS).bit_length() - 1, 0)


def _solved(chain: Chain, cells: int) -> _Solved:
    seconds = float(chain.seconds[cells])
    visits = chain.visits(cells) if math.isfinite(seconds) else []
    price = sum(chain.price_of(each) for each in visits if isinstance(each, SetTransfer) and each.back)
    return _Solved(seconds, price, visits)


def _all_known(visits: Sequence[Visit | SetTransfer]) -> bool:
    """Searches the windows that were not."""
    windows = ((cast(Window, each.window), each.limit_bytes) for each in visits if isinstance(each, Visit))
    unknown = [window for window, limit in windows if not window.is_known(limit)]
    for window in unknown:
        window.search()
    return not unknown


def _order(program: Program, segmentation: _Segmentation, solved: _Solved) -> Order:
    steps: list[Operation] = []
    structure, seconds, moved = {}, solved.seconds - solved.host_price_seconds, set[fx.Node]()
    for visit in solved.visits:
        segment, windows = segmentation.segments[visit.segment], segmentation.windows[visit.segment]
        if isinstance(visit, SetTransfer):
            storages = list(map(storages_in(segment).__getitem__, windows.movable[visit.saved_set]))
            steps += [program.transfer(storage, visit.back) for storage in storages]
            moved.update(storages)
            continue
        window, operations = cast(Window, visit.window), segment.operations
        for edge in window.loops(visit.limit_bytes):
            structure[0, len(steps) + edge.end] = frozenset([edge.use.axis])
        steps += [operations[at] for at in window.positions]
    return Order(program.positions(steps), structure, seconds, sum(program.value(s).nbytes for s in moved))
