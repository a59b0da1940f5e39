"""An operator that reads a window, such as a convolution, on an image that is split in space.

Each rank runs the same call on a *slab*: its own rows, and a halo of its neighbours'. It keeps the rows of
the result that are its own. Slabs have one length, those at the ends reaching further inwards, so no rank
needs more memory than the first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugfit.internal.sizes import to_torch
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.routes import stacked
from snugfit_autoparallel._spec import Interval
from snugfit_autoparallel._strategies.windows import Slabs, place_among


def slab_of(tensor: Tensor, dim: int, slabs: Slabs, axes: Sequence[int], rank: Rank) -> Tensor:
    at = place_among(axes, rank.mesh_shape, rank.coordinate)
    own, wanted = slabs.held[at], slabs.read[at]
    middle = _rows_of(
        tensor,
        dim,
        Interval(max(wanted.start, own.start) - own.start, min(wanted.stop, own.stop) - own.start),
    )
    reach, length, before, after = to_torch(
        (slabs.reach, own.length, own.start - wanted.start, wanted.stop - own.stop)
    )
    if not reach:
        return middle
    edges = stacked(torch.stack([tensor.narrow(dim, x, reach) for x in (0, length - reach)]), axes, rank)
    parts = [edges[at - 1, 1].narrow(dim, reach - before, before)] if before > 0 else []
    parts += [middle, *([edges[at + 1, 0].narrow(dim, 0, after)] if after > 0 else [])]
    # The others wait for this rank in the backward pass, even if it has read nothing of theirs.
    return torch.cat(parts if parts[1:] else [middle, edges[at, 0].narrow(dim, 0, 0)], dim)


def own_rows(result: Tensor, dim: int, rows: Interval) -> Tensor:
    """With no backward pass they are copied, as a plan can write later results only over a dense tensor."""
    own = _rows_of(result, dim, rows)
    return own if own is result or own.requires_grad else own.clone()


def _rows_of(tensor: Tensor, dim: int, rows: Interval) -> Tensor:
    start, length = to_torch((rows.start, rows.length))
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, start, length)
