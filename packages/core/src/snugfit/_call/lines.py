"""Calls whose sizes change in step with each other, as those of decoding do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    """The sizes `start + position * step`."""

    start: tuple[int, ...]
    step: tuple[int, ...]

    @classmethod
    def through(cls, first: Sequence[int], second: Sequence[int]) -> Line | None:
        """From the smaller of two calls, by the shortest step. None unless one is the smaller throughout."""
        low, high = sorted([tuple(first), tuple(second)])
        steps = [after - before for before, after in zip(low, high, strict=True)]
        if low == high or min(steps) < 0:
            return None
        return cls(low, tuple(step // math.gcd(*steps) for step in steps))

    def at(self, position: int) -> list[int]:
        return [size + position * step for size, step in zip(self.start, self.step, strict=True)]

    def position_of(self, sizes: Sequence[int]) -> int | None:
        axis = self.step.index(max(self.step))
        position = (sizes[axis] - self.start[axis]) // self.step[axis]
        return position if self.at(position) == list(sizes) else None
