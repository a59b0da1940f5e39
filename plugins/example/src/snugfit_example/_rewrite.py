"""Puts the operator where a model spells out `(points[:, None] - centres).abs().sum(-1)`."""

import torch
from torch import fx

from snugfit.plugin import Match, Op, Rewrite
from snugfit_example._operator import MANHATTAN

aten = torch.ops.aten


def _replace(match: Match) -> fx.Node | None:
    if not isinstance(match["centres"], fx.Node):
        return None
    points, centres, column = (match.value(match[name]) for name in ("points", "centres", "column"))
    if not points.ndim == centres.ndim == 2 or column.shape != (points.shape[0], 1, centres.shape[1]):
        return None
    # The operator adds in its inputs' dtype, where `sum` would widen a 16-bit one.
    is_wide = points.dtype == centres.dtype and points.dtype in (torch.float32, torch.float64)
    if not is_wide or match["dims"] not in ([-1], [2]):
        return None
    return match.one(MANHATTAN, match["points"], match["centres"])


_COLUMN = Op([aten.reshape.default], ["points", ...], name="column")  # `[:, None]` arrives as a reshape.
_DISTANCES = Op([aten.abs.default], [Op([aten.sub.Tensor], [_COLUMN, "centres"])])
REWRITE = Rewrite(Op([aten.sum.dim_IntList], [_DISTANCES, "dims"]), _replace)
