"""`x[arange(n), labels]`, which picks one element of each row, becomes a gather.

An index could lead to any row, so a loop over the rows would have to search each piece for every label.
"""

import torch
from torch import fx

from snugfit.internal.sizes import are_equal
from snugfit.plugin import Match, Op, Rewrite

aten = torch.ops.aten


def _gather(match: Match) -> fx.Node | None:
    source, indices = match.named()["self"], match.named()["indices"]
    if len(indices) != 2 or None in indices or indices[0].target is not aten.arange.default:
        return None
    (rows, labels), value = indices, match.value(source)
    kinds = {(each.ndim, each.dtype) for each in map(match.value, indices)}
    if value.ndim != 2 or kinds != {(1, torch.int64)} or match.value(labels).device != value.device:
        return None
    count, width = value.shape
    if not (all(are_equal(match.value(each).shape[0], count) for each in indices) and match.is_steady(rows)):
        return None
    from_start = match(
        aten.where.self, match(aten.lt.Scalar, labels, 0), match(aten.add.Tensor, labels, width), labels
    )
    return match.reshape(
        match(aten.gather.default, source, 1, match.reshape(from_start, [count, 1])), [count]
    )


PICKED_FROM_ROWS = Rewrite(Op([aten.index.Tensor]), _gather)
