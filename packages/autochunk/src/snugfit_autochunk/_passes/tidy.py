"""Removes what has no effect."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from snugfit._graph.effects import is_foreign, is_operator, is_random, written_arguments
from snugfit_autochunk._passes.editing import aten


def has_effect(node: fx.Node) -> bool:
    """A random operator advances its generator, and one with no result is an assertion."""
    op: Any = node.target
    if not is_operator(op):
        return op is not operator.getitem
    if is_foreign(op) or is_random(op, node.args, node.kwargs) or not op._schema.returns:
        return True
    return bool(written_arguments(op, node.args, node.kwargs))


def prune(graph: fx.Graph) -> bool:
    count = len(graph.nodes)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not has_effect(node):
            graph.erase_node(node)
    return len(graph.nodes) != count


def merge_views(graph: fx.Graph) -> bool:
    """Two permutations in a row become one, or none."""
    changed = False
    for node in sorted(graph.find_nodes(op="call_function", target=aten.permute.default, sort=False)):
        source, order = node.args
        if source.target is aten.permute.default:
            source, order = source.args[0], [source.args[1][dim] for dim in order]
            node.args, changed = (source, order), True
        if list(order) == sorted(order) and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(source)
            changed = True
    return changed
