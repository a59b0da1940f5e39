"""Chooses, for a chain of segments, what the forward pass keeps and what the backward pass makes again.

Let `T(i, j, m)` be the least time to run segments `i..j` forward and then backward in `m` bytes, given the
input of `i`. It is the least of

    keep     forward i, keeping one of its sets;  T(i + 1, j, m - that set);  backward i
    revisit  forward i..k-1, keeping only the input of i;  T(k, j, m - that input);  T(i, k - 1, m)

for every set and every `k`, as in Rotor (arXiv 1911.13214). A pass over a segment is a `Timed`, whose time
depends on the bytes left to it, since loops trade time for memory. `T` is a vector over `m`, in whole cells.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]

# A stretch that is revisited has at most this many segments, which keeps the work linear in the depth.
LONGEST_REVISIT = 14


class Timed(Protocol):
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


class Visit(NamedTuple):
    """One window of a plan."""

    segment: int
    window: Timed
    limit_bytes: int


Choice = tuple[int, int]
"""The number of a saved set and 0; or -1 and the `k` of a revisit."""


class Chain:
    """Solved for all budgets up to `cells` cells of `cell_bytes`."""

    def __init__(self, links: Sequence[Link], cell_bytes: int, cells: int) -> None:
        self._links, self._cell_bytes, self._last = links, cell_bytes, len(links) - 1
        self._limits = np.arange(cells + 1) * cell_bytes
        self._windows: dict[tuple[int, int], Times] = {}
        self._best: dict[tuple[int, int], Times] = {}
        for end in range(len(links)):
            for start in range(end, -1 if end == self._last else max(end - LONGEST_REVISIT, -1), -1):
                best = np.full(cells + 1, math.inf)
                for _, times in self._choices(start, end):
                    np.minimum(best, times, out=best)
                self._best[start, end] = best

    @property
    def seconds(self) -> Times:
        """For each number of cells."""
        return self._best[0, self._last]

    def visits(self, cells: int) -> list[Visit]:
        """The fastest plan in so many cells, in the order that it runs."""
        found: list[Visit] = []
        waiting: list[Visit | tuple[int, int, int]] = [(0, self._last, cells)]
        while waiting:
            if isinstance(item := waiting.pop(), Visit):
                found.append(item)
            else:
                waiting += reversed(self._expand(*item))
        return found

    def _cells(self, size: int) -> int:
        return -(-size // self._cell_bytes)

    def _time(self, window: Timed, beside: int) -> Times:
        if (id(window), beside) not in self._windows:
            self._windows[id(window), beside] = window.seconds(self._limits - beside)
        return self._windows[id(window), beside]

    def _forward(self, passes: Passes, segment: int, end: int) -> tuple[Timed, int]:
        if end == self._last:
            return passes.first, self._links[segment].beside_first
        return passes.again, self._links[end].beside_revisit

    def _choices(self, start: int, end: int) -> Iterator[tuple[Choice, Times]]:
        link = self._links[start]
        if start == end != self._last:
            yield (0, 0), self._time(link.saved_sets[0].backward, link.beside_backward)
            return
        for number, saved_set in enumerate(link.saved_sets):
            times = self._time(saved_set.backward, link.beside_backward)
            if saved_set.forward is not None:
                times = times + self._time(*self._forward(saved_set.forward, start, end))
            if start < end:
                times = times + _with_less(self._best[start + 1, end], self._cells(saved_set.saved_bytes))
            yield (number, 0), times
        plain = link.saved_sets[0]
        if start + 2 <= end and plain.forward is not None:
            opening = self._time(*self._forward(plain.forward, start, end))
            passed = np.zeros(len(self._limits))
            for k in range(start + 2, min(end, start + LONGEST_REVISIT) + 1):
                passed += self._time(*self._forward(self._links[k - 1].passing, k - 1, end))
                times = _with_less(passed + self._best[k, end], self._cells(plain.saved_bytes))
                times += opening
                times += self._best[start, k - 1]
                yield (-1, k), times

    def _expand(self, start: int, end: int, cells: int) -> list[Visit | tuple[int, int, int]]:
        number, k = min(self._choices(start, end), key=lambda each: each[1][cells])[0]
        link = self._links[start]
        saved_set = link.saved_sets[max(number, 0)]
        left = cells - self._cells(saved_set.saved_bytes)

        def forward(passes: Passes, segment: int, cells: int) -> Visit:
            window, beside = self._forward(passes, segment, end)
            return Visit(segment, window, cells * self._cell_bytes - beside)

        backward = Visit(start, saved_set.backward, cells * self._cell_bytes - link.beside_backward)
        if saved_set.forward is None or start == end != self._last:
            return [backward]
        opening = forward(saved_set.forward, start, cells)
        if number >= 0:
            return [opening, *[(start + 1, end, left)] * (start < end), backward]
        passes = [forward(self._links[at].passing, at, left) for at in range(start + 1, k)]
        return [opening, *passes, (k, end, left), (start, k - 1, cells)]


def _with_less(times: Times, cells: int) -> Times:
    """The times when so many cells are taken."""
    shifted = np.empty(len(times))
    shifted[:cells] = math.inf
    shifted[cells:] = times[: max(len(times) - cells, 0)]
    return shifted
