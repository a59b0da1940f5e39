"""The sets of tensors that are worth saving for one segment's backward pass.

    minimise   the seconds of the operations that run again  +  price × the bytes that are kept
    such that  what the backward pass reads, or an operation that runs again reads, is kept or made again

The cost is submodular in the operations that run again, so rounding the linear relaxation solves it exactly.

Each price gives a corner of the convex hull of bytes against seconds. So at any size the operations that run
again are those that free the most bytes for their time: element-wise ones long before products and attention.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csc_array

_MOST_SETS = 6


@dataclass(frozen=True)
class SavingProblem:
    """Tensors and operations are numbered. A tensor that is not in `makers` can only be kept."""

    sizes: Sequence[int]
    makers: Mapping[int, int]
    seconds: Sequence[float]
    reads: Sequence[Collection[int]]
    """For each operation."""
    needed: Collection[int]
    """What the backward pass reads."""
    fleeting: Collection[int] = ()
    """These cannot be kept."""


class Kept(NamedTuple):
    size: int
    seconds: float
    tensors: frozenset[int]


def worth_saving(saving: SavingProblem) -> list[Kept]:
    """From the smallest set to the one that recomputes least. The widest gaps are filled first."""
    if not saving.needed:
        return [Kept(0, 0.0, frozenset())]
    everything = _outcome(saving, set(range(len(saving.sizes))).difference(saving.fleeting))
    # At this price a single byte outweighs all the time.
    found = {everything, cheapest(saving, 2 * sum(saving.seconds) + 1e-9)}
    settled: set[tuple[Kept, Kept]] = set()
    while len(found) < _MOST_SETS:
        ordered = sorted(found, key=lambda each: each[:2])
        gaps = [pair for pair in pairwise(ordered) if pair not in settled]
        if not gaps:
            break
        small, large = max(
            gaps, key=lambda pair: (pair[1].size - pair[0].size) * (pair[0].seconds - pair[1].seconds)
        )
        settled.add((small, large))
        if small.size < large.size and small.seconds > large.seconds:
            price = (small.seconds - large.seconds) / (large.size - small.size)
            between = cheapest(saving, price)
            if small.size < between.size < large.size:
                found.add(between)
    return sorted(found, key=lambda each: each[:2])


def cheapest(saving: SavingProblem, price: float) -> Kept:
    """`price` is in seconds for a byte. The variables are: keep each tensor, then rerun each operation."""
    tensors, count = len(saving.sizes), len(saving.sizes) + len(saving.seconds)
    demands = [(each, None) for each in saving.needed]
    demands += [(each, step) for step, reads in enumerate(saving.reads) for each in reads]  # type: ignore[misc]
    entries = []
    for row, (tensor, reader) in enumerate(demands):
        entries.append((1.0, row, tensor))
        if tensor in saving.makers:
            entries.append((1.0, row, tensors + saving.makers[tensor]))
        if reader is not None:
            entries.append((-1.0, row, tensors + reader))
    values, *places = zip(*entries, strict=True)
    rows = csc_array((values, np.array(places, dtype=np.int32)), shape=(len(demands), count))
    # A tensor of no bytes still has a price, so that it is not kept for nothing.
    costs = np.array([*(price * (size + 1e-3) for size in saving.sizes), *saving.seconds])
    result = milp(
        costs / max(costs.max(), 1e-30) * 1e9,
        constraints=LinearConstraint(rows, lb=[float(reader is None) for _, reader in demands]),
        bounds=Bounds(0, [float(each not in saving.fleeting) for each in range(count)]),
        options={"presolve": False},
    )
    remade = {tensor for tensor, step in saving.makers.items() if result.x[tensors + step] > 0.5}
    return _outcome(saving, set(range(tensors)) - remade)


def _outcome(saving: SavingProblem, allowed: set[int]) -> Kept:
    """With nothing kept or rerun that is not needed, which the solver's tolerance could let in."""
    kept: set[int] = set()
    rerun: set[int] = set()
    waiting = list(saving.needed)
    while waiting:
        if (tensor := waiting.pop()) in allowed:
            kept.add(tensor)
        elif (step := saving.makers[tensor]) not in rerun:
            rerun.add(step)
            waiting += saving.reads[step]
    seconds = sum(saving.seconds[step] for step in sorted(rerun))
    return Kept(sum(saving.sizes[each] for each in kept), seconds, frozenset(kept))
