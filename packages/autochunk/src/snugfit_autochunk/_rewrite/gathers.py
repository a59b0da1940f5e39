"""Rows of one tensor that are gathered and then put side by side, as both ends of a graph's edges are.

One gather with the indices interleaved writes the same bytes, so the copy goes, and so do the copies of its
gradient's columns.
"""

from typing import Any

import torch
from torch import fx

from snugfit.internal.layouts import is_contiguous
from snugfit.plugin import Match, Op, Rewrite

aten = torch.ops.aten


def rows_of(node: Any) -> tuple[fx.Node, fx.Node] | None:
    """The source and the index, if the node gathers along the first dimension for one reader."""
    if node.target is aten.index_select.default and node.args[1] == 0:
        source, _, index = node.args
    elif node.target is aten.index.Tensor and len(node.args[1]) == 1:
        source, (index,) = node.args
    else:
        return None
    return (source, index) if len(node.users) == 1 else None


def _one_gather(match: Match) -> fx.Node | None:
    parts, value = match.named()["tensors"], match.value(match.node)
    gathers = [found for each in parts if (found := rows_of(each))]
    if len(gathers) != len(parts) or len(parts) < 2 or value.ndim != 2 or match.named()["dim"] not in (1, -1):
        return None
    (source, first), indices = gathers[0], [index for _, index in gathers]
    kinds = {(each.ndim, each.dtype, each.device) for each in map(match.value, indices)}
    is_alike = len(kinds) == 1 and all(each is source for each, _ in gathers) and is_contiguous(value)
    if (
        not is_alike
        or match.value(first).ndim != 1
        or match.value(first).dtype not in (torch.int64, torch.int32)
    ):
        return None
    if match.value(source).ndim != 2 or not match.is_steady(min(parts)):
        return None
    both = match.reshape(match(aten.stack.default, indices, 1), [value.shape[0] * len(parts)])
    is_selected = all(each.target is aten.index_select.default for each in parts)
    rows = (
        match(aten.index_select.default, source, 0, both)
        if is_selected
        else match(aten.index.Tensor, source, [both])
    )
    return match.reshape(rows, list(value.shape))


JOINED_GATHERS = Rewrite(Op([aten.cat.default]), _one_gather)
