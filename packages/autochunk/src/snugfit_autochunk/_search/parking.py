"""Large values that a step or a loop does not touch can be *parked* on the host while it runs.

A value is idle from one step that touches it to the next. It travels at most once in that time, so each edge
that parks it pays for the share of that time which the edge takes. Edges so stay independent of each other.
"""

import math
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo
from snugfit_autochunk._search.pieces import Vector
from snugfit_autochunk._search.schedule import Schedule

# Pinning takes time once, and memory for good, so a plan uses the host only if that saves more than this.
WORTH_MOVING = 0.96
_MOST_CANDIDATES, _SMALL = 16, 128


class Parking:
    def __init__(self, schedule: Schedule, most_bytes: int) -> None:
        """No edge parks more than `most_bytes`."""
        touches = [[born] for born in schedule.born]
        for at, reads in enumerate(schedule.reads):
            for value in dict.fromkeys(reads):
                # A gradient that is taken from the host is idle until that has happened.
                touches[value].append(at + NodeInfo(schedule.steps[at].node).takes_from_host)
        values = [v for v, size in enumerate(schedule.sizes) if size <= most_bytes and schedule.can_leave(v)]
        spans = [
            (value, since, until)
            for value in values
            for since, until in pairwise(touches[value])
            if until > since + 1
        ]
        self._values, self._since, self._until = np.array(spans, dtype=np.int64).reshape(-1, 3).T
        self._sizes, self._most_bytes = np.array(schedule.sizes, dtype=float)[self._values], most_bytes
        clock = np.array([0.0, *accumulate(step.facts.cost.seconds for step in schedule.steps)])
        self._idle_seconds = np.maximum(clock[self._until] - clock[self._since + 1], 1e-9)
        rate = hardware(schedule.program.facts.device).link_bytes_per_second if spans else math.inf
        self._travel_seconds = 2 * self._sizes / rate
        self._candidates, self._can_move = cache(self._idle_at), bool(values)
        changes = np.zeros(len(schedule.steps) + 1)
        for value in values:
            changes[schedule.born[value] + 1] += schedule.sizes[value]
            changes[schedule.dies[value] + 1] -= schedule.sizes[value]
        self.movable_bytes = np.minimum(changes.cumsum(), most_bytes)
        """At each cut: the most that could be on the host, parked or streamed."""

    def __bool__(self) -> bool:
        return self._can_move

    def _idle_at(self, cut: int) -> NDArray[np.int64]:
        """Those that are idle during the step before it: the largest, with the longest idle first."""
        found = np.flatnonzero((self._since < cut - 1) & (cut <= self._until))
        found = found[np.argsort(-self._sizes[found], kind="stable")[:_MOST_CANDIDATES]]
        found = found[self._sizes[found] * _SMALL >= self._sizes[found[:1]].sum()]
        found = found[np.argsort(-self._idle_seconds[found], kind="stable")]
        return found[np.cumsum(self._sizes[found]) <= self._most_bytes]  # type: ignore[no-any-return]

    def _sizes_for(self, cut: int, lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each edge and each candidate; 0 where the edge touches it."""
        found = self._candidates(cut)
        return self._sizes[found] * (self._since[found] < (cut - lengths)[:, None])  # type: ignore[no-any-return]

    def spare_bytes(self, cut: int, lengths: NDArray[np.int64]) -> Vector:
        """The most that edges of these lengths, which end at the cut, can park."""
        return self._sizes_for(cut, lengths).sum(1)  # type: ignore[no-any-return]

    def _taken(self, cut: int, lengths: NDArray[np.int64], excess: Vector) -> NDArray[np.bool_]:
        sizes = self._sizes_for(cut, lengths)
        return (sizes > 0) & (np.cumsum(sizes, 1) - sizes < excess[:, None])

    def seconds(self, cut: int, lengths: NDArray[np.int64], excess: Vector, seconds: Vector) -> Vector:
        """What it costs each edge to shed its `excess` bytes. Infinite where it cannot."""
        found, result = self._candidates(cut), np.where(excess > 0, math.inf, 0.0)
        if len(open_ := np.flatnonzero((excess > 0) & (excess <= self._sizes[found].sum()))):
            taken = self._taken(cut, lengths[open_], excess[open_])
            shares = np.minimum(seconds[open_, None] / self._idle_seconds[found], 1)
            costs = (taken * shares) @ self._travel_seconds[found]
            result[open_] = np.where(taken @ self._sizes[found] >= excess[open_], costs, math.inf)
        return result

    def parked(self, cut: int, length: int, excess: float) -> tuple[int, ...]:
        """The values that one edge parks."""
        (taken,) = self._taken(cut, np.array([length]), np.array([excess]))
        return tuple(self._values[self._candidates(cut)[taken]].tolist())
