"""Reductions that programs share: what each keeps, and how torch merges their results.

For each kind, `triton_parts` has a `_step` that takes in a tile, and a `_fold` that gives one row of results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class ReductionKind(NamedTuple):
    states: Sequence[str]
    """What each starts as, given the tile's `rows` and `columns`."""
    planes: int
    """The numbers that a program leaves for each result."""
    merge: Callable[[Tensor, float], Sequence[Tensor]]
    """Takes those as (planes, parts, *shape), and a variance's correction."""
    spare_planes: int
    """A bound on what that allocates, besides the results."""


def _full(value: str, columns: str = "{columns}", dtype: str = "tl.float32") -> str:
    return f"tl.full([{{rows}}, {columns}], {value}, {dtype})"


def _moments(partials: Tensor, correction: float) -> Sequence[Tensor]:
    counts, means, squares = partials
    count = counts.sum(0)
    mean = (counts * means).sum(0).div_(count)
    total = squares.addcmul_(means.sub_(mean).square_(), counts).sum(0)
    return total.div_(count.sub_(correction).clamp_(min=0) if correction else count), mean


def _with_places(extreme: Callable[..., Sequence[Tensor]], partials: Tensor, _: float) -> Sequence[Tensor]:
    values, parts = extreme(partials[0], 0)
    return values, partials[1].view(torch.int32).gather(0, parts[None])[0]


_ZEROS, _LOWEST, _HIGHEST = _full("0"), _full('float("-inf")'), _full('float("inf")')
_NOWHERE = _full("2147483647", dtype="tl.int32")
KINDS = {
    "sum": ReductionKind([_ZEROS], 1, lambda partials, _: [partials[0].sum(0)], 2),
    "max": ReductionKind([_LOWEST], 1, lambda partials, _: [partials[0].amax(0)], 2),
    "min": ReductionKind([_HIGHEST], 1, lambda partials, _: [partials[0].amin(0)], 2),
    "logsumexp": ReductionKind([_LOWEST, _ZEROS], 1, lambda partials, _: [partials[0].logsumexp(0)], 5),
    "moments": ReductionKind([_full("0", "1"), _ZEROS, _ZEROS], 3, _moments, 5),
    "argmax": ReductionKind([_LOWEST, _NOWHERE], 2, partial(_with_places, torch.max), 8),
    "argmin": ReductionKind([_HIGHEST, _NOWHERE], 2, partial(_with_places, torch.min), 8),
}
