"""Removes what has no effect."""

from typing import Any, cast

import torch
from torch import fx

from snugfit.internal.graphs import Editor
from snugfit.internal.operators import instances
from snugfit.plugin import GraphFacts

aten = torch.ops.aten


def expand_broadcasts(graph: fx.Graph, facts: GraphFacts) -> bool:
    """`broadcast_tensors`, which most losses begin with, gives views of several tensors at once.

    An axis is followed only through a view of one.
    """
    nodes = graph.find_nodes(op="call_function", target=aten.broadcast_tensors.default)
    for node in nodes:
        edit, sources = Editor(node, facts), list(instances(node.args, fx.Node))
        for item in list(node.users):
            source, shape = sources[cast(int, item.args[1])], edit.value(item).shape
            same = edit.value(source).shape == shape
            item.replace_all_uses_with(source if same else edit(aten.expand.default, source, list(shape)))
    return bool(nodes)


def merge_views(graph: fx.Graph) -> bool:
    """Two permutations in a row become one, or none."""
    changed = False
    for node in sorted(graph.find_nodes(op="call_function", target=aten.permute.default, sort=False)):
        source, order = cast(tuple[Any, list[int]], node.args)
        if source.target is aten.permute.default:
            source, order = source.args[0], [source.args[1][dim] for dim in order]
            node.args, changed = (source, order), True
        if list(order) == sorted(order) and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(source)
            changed = True
    return changed
