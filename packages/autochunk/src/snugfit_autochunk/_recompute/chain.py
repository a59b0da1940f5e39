"""Chooses, for a chain of segments, what the forward pass keeps and what the backward pass makes again.

Let `T(i, j, m)` be the least time to run segments `i..j` forward and then backward in `m` bytes, given the
input of `i`. It is the least of

    keep     forward i, keeping one of its sets;  T(i + 1, j, m - that set);  backward i
    revisit  forward i..k-1, keeping only the input of i;  T(k, j, m - that input);  T(i, k - 1, m)
    move     forward i, sending one of its sets to the host;  T(i + 1, j, m);  fetch it;  backward i

for every set and every `k`, as in Rotor (arXiv 1911.13214). A set that moves either holds the step up, or
travels while segment i + 1 runs, which then has that much less. A pass over a segment is a `Timed`, whose
time depends on the bytes left to it, since loops trade time for memory. `T` is a vector over cells.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from snugfit.internal.memory import HIDDEN_COST

Times = NDArray[np.float64]

# A stretch that is revisited has at most this many segments, which keeps the work linear in the depth.
LONGEST_REVISIT = 14
_WINDOWS_KEPT = 16 * LONGEST_REVISIT


class Timed(Hashable, Protocol):
    def seconds(self, limits: NDArray[np.int64]) -> Times:
        """For rising numbers of bytes, its inputs included. It never rises, and is infinite for too few."""


class Passes(NamedTuple):
    """Forward over one segment: for the first time, and again."""

    first: Timed
    again: Timed


class SavedSet(NamedTuple):
    """One choice of what a segment saves. `forward` is None where its one window holds both passes."""

    saved_bytes: int
    forward: Passes | None
    backward: Timed
    movable_bytes: int = 0
    """How much of it can wait on the host."""
    copy_seconds: float = 0.0
    """To copy that, one way."""
    launch_seconds: float = 0.0
    """To start those copies and wait for them, one way."""


@dataclass(frozen=True)
class Link:
    """A segment as the choice sees it. The bytes `beside` a window are alive whatever is chosen."""

    saved_sets: Sequence[SavedSet]
    """The first keeps the segment's input, and no more."""
    passing: Passes
    """Forward, keeping nothing."""
    beside_first: int
    beside_revisit: int
    """Beside a forward pass that runs just before this segment's backward."""
    beside_backward: int
    hiding_seconds: tuple[float, float] = (0.0, 0.0)
    """The least that its forward and backward passes take, during which a copy can run."""


class Visit(NamedTuple):
    """One window of a plan."""

    segment: int
    window: Timed
    limit_bytes: int


class SetTransfer(NamedTuple):
    """The moment when a saved set has left the device, or when it starts to come back."""

    segment: int
    saved_set: int
    back: bool


class Whereabouts(Enum):
    DEVICE = auto()
    HOST = auto()
    HOST_OVERLAPPED = auto()


class _Choice(NamedTuple):
    saved_set: int
    place: Whereabouts = Whereabouts.DEVICE
    revisit: int = 0
    """The `k` of a revisit, or 0."""


class _Rest(NamedTuple):
    """Segments that are still to be planned. The set of the one before may be travelling meanwhile."""

    start: int
    end: int
    cells: int
    travelling: int | None = None


class Chain:
    """Solved for all budgets up to `cells` cells of `cell_bytes`.

    With a `host_price`, sets may move. It is what a byte on the host counts as, in seconds.
    """

    def __init__(
        self, links: Sequence[Link], cell_bytes: int, cells: int, host_price: float | None = None
    ) -> None:
        self._links, self._cell_bytes, self._last = links, cell_bytes, len(links) - 1
        self._limits, self._host_price = np.arange(cells + 1) * cell_bytes, host_price
        # Neighbouring stretches share many windows, but all of them would take most of the memory.
        self._time = lru_cache(_WINDOWS_KEPT)(partial(_time_of, self._limits))
        self._best: dict[tuple[int, int], Times] = {}
        self._crowded: dict[tuple[int, int], Times] = {}
        """From a segment to the last, where so many cells are taken while that one runs."""
        for end in range(len(links)):
            for start in range(end, -1 if end == self._last else max(end - LONGEST_REVISIT, -1), -1):
                saving = list(self._saving(start, end))
                self._best[start, end] = self._least(chain(_added(saving, 0), self._revisits(start, end)))
                for each in self._movable(start - 1, end) if start < end else ():
                    taken = self._cells(each.movable_bytes)
                    self._crowded[start, taken] = self._least(_added(saving, taken))

    @property
    def seconds(self) -> Times:
        """For each number of cells. They include the price of the host's memory."""
        return self._best[0, self._last]

    def visits(self, cells: int) -> list[Visit | SetTransfer]:
        """The fastest plan in so many cells, in the order that it runs."""
        found: list[Visit | SetTransfer] = []
        waiting: list[Visit | SetTransfer | _Rest] = [_Rest(0, self._last, cells)]
        while waiting:
            if isinstance(item := waiting.pop(), _Rest):
                waiting += reversed(self._expand(item))
            else:
                found.append(item)
        return found

    def price_of(self, moved: SetTransfer) -> float:
        return self._price(moved.segment, self._links[moved.segment].saved_sets[moved.saved_set])

    def _price(self, segment: int, saved_set: SavedSet) -> float:
        """Later segments pay more, so that equal layers do not all give up the host at the same price."""
        return (self._host_price or 0) * saved_set.movable_bytes * (1 + segment / len(self._links))

    def _least(self, choices: Iterable[tuple[_Choice, Times]]) -> Times:
        best = np.full(len(self._limits), math.inf)
        for _, times in choices:
            np.minimum(best, times, out=best)
        return best

    def _cells(self, size: int) -> int:
        return -(-size // self._cell_bytes)

    def _forward(self, passes: Passes, segment: int, end: int) -> tuple[Timed, int]:
        if end == self._last:
            return passes.first, self._links[segment].beside_first
        return passes.again, self._links[end].beside_revisit

    def _movable(self, segment: int, end: int) -> list[SavedSet]:
        """Sets move only in the first forward pass."""
        may_move = self._host_price is not None and 0 <= segment < end == self._last
        return [each for each in self._links[segment].saved_sets if each.movable_bytes] if may_move else []

    def _saving(self, start: int, end: int) -> Iterator[tuple[_Choice, Times, Times | float]]:
        """Each choice with the times of the segment's own windows, and of all that lies between them."""
        link = self._links[start]
        if start == end != self._last:
            yield _Choice(0), self._time(link.saved_sets[0].backward, link.beside_backward), 0.0
            return
        movable = self._movable(start, end)
        for number, saved_set in enumerate(link.saved_sets):
            own = self._time(saved_set.backward, link.beside_backward)
            if saved_set.forward is not None:
                own = own + self._time(*self._forward(saved_set.forward, start, end))
            saved = self._cells(saved_set.saved_bytes)
            yield _Choice(number), own, _with_less(self._best[start + 1, end], saved) if start < end else 0.0
            for place, rest in self._moving(start, saved_set) if saved_set in movable else ():
                yield _Choice(number, place), own, rest

    def _moving(self, start: int, saved_set: SavedSet) -> Iterator[tuple[Whereabouts, Times]]:
        staying, copy = self._cells(saved_set.saved_bytes - saved_set.movable_bytes), saved_set.copy_seconds
        fixed = 2 * saved_set.launch_seconds + self._price(start, saved_set)
        yield Whereabouts.HOST, _with_less(self._best[start + 1, self._last], staying) + (fixed + 2 * copy)
        if (rest := self._crowded.get((start + 1, self._cells(saved_set.movable_bytes)))) is not None:
            hidden = sum(min(copy, seconds) for seconds in self._links[start + 1].hiding_seconds)
            exposed = 2 * copy - hidden * (1 - HIDDEN_COST)
            yield Whereabouts.HOST_OVERLAPPED, _with_less(rest, staying) + (fixed + exposed)

    def _revisits(self, start: int, end: int) -> Iterator[tuple[_Choice, Times]]:
        plain = self._links[start].saved_sets[0]
        if start + 2 <= end and plain.forward is not None:
            ahead = self._time(*self._forward(plain.forward, start, end)).copy()
            taken = min(self._cells(plain.saved_bytes), len(ahead))
            ahead[:taken], left = math.inf, len(ahead) - taken
            for k in range(start + 2, min(end, start + LONGEST_REVISIT) + 1):
                ahead[taken:] += self._time(*self._forward(self._links[k - 1].passing, k - 1, end))[:left]
                times = ahead + self._best[start, k - 1]
                times[taken:] += self._best[k, end][:left]
                yield _Choice(0, revisit=k), times

    def _expand(self, rest: _Rest) -> list[Visit | SetTransfer | _Rest]:
        start, end, cells, travelling = rest
        link, taken, moves = self._links[start], 0, list[SetTransfer]()
        if travelling is not None:
            taken = self._cells(self._links[start - 1].saved_sets[travelling].movable_bytes)
            moves = [SetTransfer(start - 1, travelling, back) for back in (False, True)]
        choices = [*_added(self._saving(start, end), taken), *(() if moves else self._revisits(start, end))]
        number, place, k = min(choices, key=lambda each: each[1][cells])[0]
        saved_set = link.saved_sets[number]
        left = cells - self._cells(
            saved_set.saved_bytes - saved_set.movable_bytes * (place is not Whereabouts.DEVICE)
        )

        def forward(passes: Passes, segment: int, cells: int) -> Visit:
            window, beside = self._forward(passes, segment, end)
            return Visit(segment, window, cells * self._cell_bytes - beside)

        backward = Visit(start, saved_set.backward, (cells - taken) * self._cell_bytes - link.beside_backward)
        if saved_set.forward is None or start == end != self._last:
            return [backward]
        opening = forward(saved_set.forward, start, cells - taken)
        if k:
            passes = [forward(self._links[at].passing, at, left) for at in range(start + 1, k)]
            return [opening, *passes, _Rest(k, end, left), _Rest(start, k - 1, cells)]
        between: list[Visit | SetTransfer | _Rest] = []
        if start < end:
            between = [_Rest(start + 1, end, left, number if place is Whereabouts.HOST_OVERLAPPED else None)]
        if place is Whereabouts.HOST:
            between = [SetTransfer(start, number, False), *between, SetTransfer(start, number, True)]
        return [opening, *moves[:1], *between, *moves[1:], backward]


def _time_of(limits: NDArray[np.int64], window: Timed, beside: int) -> Times:
    return window.seconds(limits - beside)


def _added(
    saving: Iterable[tuple[_Choice, Times, Times | float]], taken: int
) -> Iterator[tuple[_Choice, Times]]:
    """`taken` cells are missing while the segment's own windows run."""
    return ((choice, (_with_less(own, taken) if taken else own) + rest) for choice, own, rest in saving)


def _with_less(times: Times, cells: int) -> Times:
    """The times when so many cells are taken."""
    shifted = np.empty(len(times))
    shifted[:cells] = math.inf
    shifted[cells:] = times[: max(len(times) - cells, 0)]
    return shifted
