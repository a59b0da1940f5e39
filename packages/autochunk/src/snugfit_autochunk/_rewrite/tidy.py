"""Removes what has no effect."""

from typing import Any, cast

import torch
from torch import fx

from snugfit.internal.graphs import Editor, NodeInfo
from snugfit.internal.operators import instances, operators
from snugfit.plugin import GraphFacts

aten = torch.ops.aten
_RECURRENT = operators("lstm.input gru.input rnn_tanh.input rnn_relu.input")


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


def put_time_first(graph: fx.Graph, facts: GraphFacts) -> bool:
    """As torch does inside a recurrent layer. Its batch is then the second dimension of all its results."""
    layers = [node for node in graph.nodes if node.target in _RECURRENT and node.args[-1] is True]
    for node in layers:
        turned = Editor(node, facts)(aten.permute.default, node.args[0], [1, 0, 2])
        node.args = turned, *node.args[1:-1], False
        for item in [each for each in node.users if each.args[1] == 0]:
            users = list(item.users)
            with graph.inserting_after(item):
                back = graph.call_function(aten.permute.default, (item, [1, 0, 2]))
            NodeInfo(back).update(NodeInfo(item))
            item.replace_all_uses_with(back, users.__contains__)
    return bool(layers)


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
