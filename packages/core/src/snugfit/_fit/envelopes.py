"""Knows that a call fits without tracing it, as in decoding, where every step has new sizes.

A call fits if its sizes lie between those of two traced calls that ran the same operators, and the larger
fits with room to spare. The larger is usually made up: the latest call, carried on in the way it has grown.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import le

from snugfit._call.call import Call
from snugfit._fit.traces import Trace, function_key
from snugfit._torch_private import unobserved

_MOST_FAMILIES, _MOST_POINTS = 8, 6
_GROWTHS = (32.0, 4.0, 1.5)
# Between two sizes a library may pick a kernel with a larger workspace.
_MARGIN = 1.1


@dataclass(frozen=True)
class _Point:
    sizes: Sequence[int]
    outline: int
    peak_bytes: int
    trace: Trace | None
    """None for a call that was made up."""


class Envelopes:
    def __init__(self) -> None:
        self._families: OrderedDict[Hashable, list[_Point]] = OrderedDict()

    def around(self, call: Call) -> tuple[Trace, int] | None:
        """A traced call that is like this one, and a bound on this one's peak."""
        points = self._families.get(_family(call), ())
        for upper in sorted(points, key=lambda point: point.peak_bytes):
            if all(map(le, call._sizes, upper.sizes)):
                for lower in reversed(points):
                    if (
                        lower.trace
                        and _brackets(lower, call._sizes, upper)
                        and lower.trace.capture.resembles(call)
                    ):
                        return lower.trace, int(upper.peak_bytes * _MARGIN)
        return None

    def add(self, call: Call, trace: Trace, budget: int) -> None:
        """`trace` is of a call that fits `budget` as it is."""
        points = [
            p for p in self._families.pop(_family(call), ()) if not p.trace or p.trace.capture.is_current()
        ]
        points *= any(point.trace for point in points)
        latest = _Point(call._sizes, trace.outline, trace.peak_bytes, trace)
        earlier = next((p for p in reversed(points) if p.trace and p.outline == latest.outline), None)
        points.append(latest)
        if (
            earlier is not None
            and earlier.sizes != latest.sizes
            and all(map(le, earlier.sizes, latest.sizes))
        ):
            points += _made_up(call, trace, earlier, budget)
        self._families[_family(call)] = points[-_MOST_POINTS:]
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)


def _family(call: Call) -> Hashable:
    return function_key(call.function), call._family


def _brackets(lower: _Point, sizes: Sequence[int], upper: _Point) -> bool:
    if lower.outline != upper.outline or not all(map(le, lower.sizes, sizes)):
        return False
    # Models branch on whether two lengths are equal, so those that vary must agree on that as well.
    varying = [
        (low, size) for low, size, high in zip(lower.sizes, sizes, upper.sizes, strict=True) if low != high
    ]
    return len(set(varying)) == len({low for low, _ in varying}) == len({size for _, size in varying})


def _made_up(call: Call, trace: Trace, earlier: _Point, budget: int) -> list[_Point]:
    steps = [now - before for now, before in zip(call._sizes, earlier.sizes, strict=True)]
    doubling = min(size / step for size, step in zip(call._sizes, steps, strict=True) if step)
    for growth in _GROWTHS:
        times = max(int(doubling * (growth - 1)), 1)
        sizes = [size + times * step for size, step in zip(call._sizes, steps, strict=True)]
        with unobserved():
            capture = trace.capture.at_sizes(call, sizes)
        larger = capture and Trace(call, capture=capture)
        if larger and larger.outline == trace.outline and larger.peak_bytes * _MARGIN <= budget:
            return [_Point(sizes, larger.outline, larger.peak_bytes, None)]
    return []
