"""Proves that a call fits without tracing it, as in decoding, where every step has new sizes.

Two traced calls that ran the same operators define a line of sizes. A third, far along that line, is made
up and traced with its sizes as symbols, which gives every condition that the model's Python puts on them.
A call between the first and the third that meets those conditions runs the same operators on tensors no
larger, so it fits if the third does. Any other call is traced.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count

from snugfit._call.call import Call
from snugfit._call.lines import Line
from snugfit._plan.traces import Trace, function_key
from snugfit._torch_private import unobserved

_MOST_FAMILIES, _MOST_KEPT = 8, 4
_GROWTHS = (32.0, 4.0, 1.5)
# Between two sizes a library may pick a kernel with a larger workspace.
_MARGIN = 1.1
# A distance that shares no factor with a stride shows which sizes are rounded to it.
_STRIDES = 2 * 3 * 5 * 7


@dataclass(frozen=True)
class _Envelope:
    line: Line
    end: int
    holds_at: Callable[[int], bool]
    trace: Trace
    peak_bytes: int

    def covers(self, call: Call) -> bool:
        position = self.line.position_of(call._sizes)
        if position is None or not 0 <= position <= self.end:
            return False
        return self.holds_at(position) and self.trace.capture.resembles(call)


@dataclass
class _Family:
    """Calls that differ only in their sizes."""

    traced: list[tuple[Sequence[int], Trace]] = field(default_factory=list)
    envelopes: list[_Envelope] = field(default_factory=list)
    misses: int = 0
    """How many traces in a row have led to no envelope."""


class Envelopes:
    def __init__(self) -> None:
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()

    def around(self, call: Call) -> tuple[Trace, int] | None:
        """A traced call that is like this one, and a bound on this one's peak."""
        family = self._families.get(_key(call))
        found = next((each for each in family.envelopes if each.covers(call)), None) if family else None
        return None if found is None else (found.trace, found.peak_bytes)

    def add(self, call: Call, trace: Trace, budget: int) -> None:
        """`trace` is of a call that fits `budget` as it is."""
        family = self._families[_key(call)] = self._families.pop(_key(call), _Family())
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        earlier = [(sizes, each) for sizes, each in family.traced if each.capture.is_current()]
        family.traced = [(call._sizes, trace), *earlier][:_MOST_KEPT]
        envelopes = [each for each in family.envelopes if each.trace.capture.is_current()]
        for sizes, other in earlier:
            if other.outline == trace.outline and (line := Line.through(sizes, call._sizes)):
                # A model that pins its sizes would otherwise pay for the attempt at each of them.
                is_due = family.misses.bit_count() <= 1
                made = _extended(call, trace, line, sizes, other, budget) if is_due else None
                family.misses = 0 if made else family.misses + 1
                envelopes += [made] if made else []
                break
        family.envelopes = sorted(envelopes[-_MOST_KEPT:], key=lambda each: each.peak_bytes)


def _key(call: Call) -> Hashable:
    return function_key(call.function), call._family


def _extended(
    call: Call, trace: Trace, line: Line, sizes: Sequence[int], other: Trace, budget: int
) -> _Envelope | None:
    if (along := getattr(trace.capture, "along", None)) is None:  # Another package's capture.
        return None
    traced = {line.position_of(sizes) or 0: other.capture, line.position_of(call._sizes) or 0: trace.capture}
    last = max(traced)
    doubling = min(size / step for size, step in zip(line.at(last), line.step, strict=True) if step)
    for growth in _GROWTHS:
        further = next(n for n in count(max(int(doubling * (growth - 1)), 2)) if math.gcd(n, _STRIDES) == 1)
        with unobserved():
            found = along(call, line, traced, last + further)
        if found is not None:
            far = Trace(call, capture=found[0])
            peak = int(max(far.peak_bytes, trace.peak_bytes, other.peak_bytes) * _MARGIN)
            if far.outline == trace.outline and peak <= budget:
                return _Envelope(line, last + further, found[1], trace, peak)
    return None
