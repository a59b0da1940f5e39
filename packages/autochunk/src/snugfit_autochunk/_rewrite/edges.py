"""Moves a linear layer from a graph's edges to its nodes, of which there are far fewer.

A layer after a gather can run before it, and one before a scattered sum can run after it. Both only change
the order of a sum. In half precision that would add roundings, so it is left as it is.
"""

from typing import Any

import torch
from torch import fx

from snugfit.internal.layouts import is_contiguous
from snugfit.plugin import Match, Op, Rewrite
from snugfit_autochunk._rewrite.gathers import rows_of

aten = torch.ops.aten

_DTYPES = (torch.float32, torch.float64)
# Edges for each node, and multiplications in the layer, from which it pays for the further operators.
_LEAST_DEGREE, _LEAST_WORK = 4, 1 << 28


def _is_plain_layer(match: Match, layer: fx.Node) -> bool:
    named, result = match.named(layer), match.value(layer)
    weight, bias = match.value(named["weight"]), named["bias"] and match.value(named["bias"])
    if result.ndim != 2 or weight.ndim != 2 or result.dtype not in _DTYPES or not is_contiguous(result):
        return False
    is_large = match.roughly(result.shape[0] * weight.numel) >= _LEAST_WORK
    return is_large and (bias is None or bias.shape == weight.shape[:1])


def _is_dense_graph(match: Match, nodes: fx.Node, index: fx.Node) -> bool:
    table, places = match.value(nodes), match.value(index)
    if table.ndim != 2 or places.ndim != 1 or places.dtype != torch.int64 or places.device != table.device:
        return False
    return match.roughly(places.numel) >= _LEAST_DEGREE * match.roughly(table.shape[0]) > 0


def _before_gathers(match: Match) -> fx.Node | None:
    source, weight, bias = match["source"], match["weight"], match["bias"]
    is_joined = source.target is aten.cat.default and match.named(source)["dim"] in (1, -1)
    parts: Any = match.named(source)["tensors"] if is_joined else [source]
    gathers = {each: found for each in parts if (found := rows_of(each)) and _is_dense_graph(match, *found)}
    if not gathers or len(source.users) > 1 or not _is_plain_layer(match, match.node):
        return None
    result = match.value(match.node)
    if any((x.ndim, x.dtype) != (2, result.dtype) for x in map(match.value, parts)) or not match.is_steady(
        min(parts)
    ):
        return None
    nodes = max(match.roughly(match.value(table).shape[0]) for table, _ in gathers.values())
    if not match.may_take(nodes * match.roughly(result.shape[1]) * result.dtype.itemsize):
        return None
    total, start = None, 0
    for part in parts:
        columns = match(aten.slice.Tensor, weight, 1, start, start := start + match.value(part).shape[1])
        if part in gathers:
            table, index = gathers[part]
            rows = match(aten.linear.default, _only_those_read(match, table, index), columns, bias)
            term = match(part.target, rows, *part.args[1:])
        else:
            term = match(aten.linear.default, part, columns, bias)
        total, bias = term if total is None else match(aten.add.Tensor, total, term), None
    return total


def _only_those_read(match: Match, table: fx.Node, index: fx.Node) -> fx.Node:
    """A node with no edges may hold NaN, which must not reach the weight's gradient."""
    value = match.value(table)
    everywhere = match(aten.full.default, [value.shape[0], 1], True, dtype=torch.bool, device=value.device)
    unread = match(aten.index_fill.int_Scalar, everywhere, 0, index, False)
    return match.one(aten.masked_fill.Scalar, table, unread, 0)


def _after_scatter(match: Match) -> fx.Node | None:
    base, index, layer = match["base"], match["index"], match["layer"]
    if not _is_plain_layer(match, layer) or not _is_dense_graph(match, base, index):
        return None
    value, (edges, width) = match.value(match.node), match.value(match["source"]).shape
    if not is_contiguous(value) or not match.may_take(
        match.roughly(value.shape[0] * width) * value.dtype.itemsize
    ):
        return None

    def summed(terms: fx.Node) -> fx.Node:
        shape, dtype = [value.shape[0], match.value(terms).shape[1]], match.value(terms).dtype
        zeros = match(aten.full.default, shape, 0, dtype=dtype, device=value.device)
        return match.one(aten.index_add.default, zeros, 0, index, terms)

    total = match.one(
        aten.add.Tensor, base, match(aten.linear.default, summed(match["source"]), match["weight"])
    )
    if match["bias"] is None:
        return total
    # Counted as integers: in float32 a count stops at 2^24.
    one = match(aten.full.default, [1, 1], 1, dtype=torch.int64, device=value.device)
    counts = summed(match(aten.expand.default, one, [edges, 1]))
    return match.one(
        aten.add.Tensor, total, match(aten.mul.Tensor, match.cast(counts, value.dtype), match["bias"])
    )


_LAYER = Op([aten.linear.default], ["source", "weight", "bias"], "layer")
LAYER_BEFORE_GATHERS = Rewrite(_LAYER, _before_gathers)
LAYER_AFTER_SCATTER = Rewrite(Op([aten.index_add.default], ["base", 0, "index", _LAYER]), _after_scatter)
