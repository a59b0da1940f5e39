"""Which rows each rank holds, reads and makes, where an operator that reads a window is split in space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from snugfit.plugin import Axis, Part
from snugfit_autoparallel._spec import Interval, ShardingSpec, Split


def shards_of(length: int, pieces: Sequence[int]) -> list[Interval]:
    """Over mesh axes of these sizes, in the order of their coordinates."""
    spec = ShardingSpec((Split(0),) * len(pieces))
    return [spec._spans((length,), pieces, each)[0] for each in product(*map(range, pieces))]


def last_shard(length: int, pieces: Sequence[int]) -> int:
    """The length of the shortest."""
    return ShardingSpec((Split(0),) * len(pieces)).local_shape((length,), pieces, [n - 1 for n in pieces])[0]


def place_among(axes: Sequence[int], mesh_shape: Sequence[int], coordinate: Sequence[int]) -> int:
    """A rank's place in that order."""
    place = 0
    for axis in axes:
        place = place * mesh_shape[axis] + coordinate[axis]
    return place


@dataclass(frozen=True)
class Slabs:
    """Each field has an entry for each rank. The input and the result are both split as DTensor splits."""

    held: Sequence[Interval]
    read: Sequence[Interval]
    steps: Sequence[Part]
    """Those of the axis that it reads."""
    kept: Sequence[Interval]
    """Of the slab's result."""
    reach: int
    """The most rows that any rank reads of a neighbour's."""

    @classmethod
    def of(cls, axis: Axis, lengths: tuple[int, int], pieces: Sequence[int]) -> Slabs | None:
        """`lengths` are the input's and the result's. None if a rank would need more than its neighbours
        have."""
        assert axis.inputs[0] is not None and axis.output is not None
        (before, after), taken, made = axis.halo or (0, 0), axis.inputs[0].inner, axis.output.inner
        held, own = (shards_of(length, pieces) for length in lengths)
        last = axis.size - 1
        needs = [
            (max(min(x.start // made, last) - before, 0), min((x.stop + made - 1) // made + after, axis.size))
            for x in own
        ]
        width = max(stop - start for start, stop in needs)
        steps = [Part(first := min(start, axis.size - width), first + width) for start, _ in needs]
        # The last step has the rows that no whole step is left for.
        ends = (
            lengths[0] if each.stop == axis.size else min(each.stop * taken, lengths[0]) for each in steps
        )
        read = [Interval(each.start * taken, end) for each, end in zip(steps, ends, strict=True)]
        pairs = list(zip(held, read, strict=True))
        reach = max(max(has.start - reads.start, reads.stop - has.stop, 0) for has, reads in pairs)
        is_near = all(max(has.start, reads.start) < min(has.stop, reads.stop) for has, reads in pairs)
        if not (all(each.length for each in own) and is_near and reach <= min(each.length for each in held)):
            return None
        kept = [
            Interval(x.start - s.start * made, x.stop - s.start * made)
            for x, s in zip(own, steps, strict=True)
        ]
        return cls(held, read, steps, kept, reach)
