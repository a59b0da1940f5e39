"""Turns `scores += bias` into `scores + bias` where nothing could tell, so that it can be looped over."""

from collections import defaultdict

import torch
from torch import fx

from snugfit.internal.graphs import Editor, as_copied, out_of_place
from snugfit.internal.layouts import is_dense, memory_order, same_layout
from snugfit.plugin import GraphFacts

aten = torch.ops.aten


def functionalise(graph: fx.Graph, facts: GraphFacts) -> bool:
    storage: dict[fx.Node, fx.Node] = {}
    sharers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    changed = False
    for node in graph.nodes:
        known = facts.nodes[node]
        if known.writes and _rewrite(node, facts, storage, sharers):
            changed, storage[node] = True, node
        elif known.storage is node:
            storage[node] = node
        else:
            # A view follows its base, which an earlier rewrite may have replaced.
            parents = [*node.all_input_nodes, *(p for n in node.all_input_nodes for p in n.all_input_nodes)]
            storage[node] = storage[next(n for n in parents if facts.nodes[n].storage is known.storage)]
        sharers[storage[node]].append(node)
    return changed


def _rewrite(
    node: fx.Node, facts: GraphFacts, storage: dict[fx.Node, fx.Node], sharers: dict[fx.Node, list[fx.Node]]
) -> bool:
    call, target = facts.nodes[node].call, node.args[0] if node.args else None
    if call is None or not isinstance(target, fx.Node) or len(facts.nodes[node].writes) != 1:
        return False
    value = facts.nodes[target].value
    if storage[target].op == "placeholder":
        return False
    if target.target is aten.diagonal.default:
        return _write_diagonal(node, facts, sharers[storage[target]])
    others = (each for each in sharers[storage[target]] if each is not target)
    if any(facts.nodes[target].lazy_bits):
        return False
    if not is_dense(value) or any(user > node for each in others for user in each.users):
        return False
    if call.op is aten.copy_.default:
        return _overwrite(node, target, facts)
    if (pure := out_of_place(call)) is None or not same_layout(pure[1], value):
        return False
    node.target = pure[0]
    target.replace_all_uses_with(node, lambda user: user > node)
    return True


def _overwrite(node: fx.Node, target: fx.Node, facts: GraphFacts) -> bool:
    edit, value = Editor(node, facts), facts.nodes[target].value
    if (spread := as_copied(edit, node.args[1], value)) is None:
        return False
    order = memory_order(value)
    dense = edit(aten.clone.default, edit.permute(spread, order), memory_format=torch.contiguous_format)
    node.target, node.kwargs = aten.permute.default, {}
    node.args = dense, [order.index(dim) for dim in range(value.ndim)]
    target.replace_all_uses_with(node, lambda user: user > node)
    return True


def _write_diagonal(node: fx.Node, facts: GraphFacts, sharers: list[fx.Node]) -> bool:
    """Into a copy of the matrix, where later steps read nothing else of its memory."""
    call, edit, target = facts.nodes[node].call, Editor(node, facts), node.all_input_nodes[0]
    matrix, value = target.all_input_nodes[0], facts.nodes[target].value
    # Given a view, the operator would copy all of its storage.
    if facts.nodes[matrix].storage is not matrix or node.users:
        return False
    if call is None or any(user > node for each in sharers if each is not matrix for user in each.users):
        return False
    if call.op is aten.copy_.default:
        new = as_copied(edit, node.args[1], value)
    else:
        pure = out_of_place(call)
        new = pure and edit.cast(edit.one(pure[0], *node.args, **node.kwargs), value.dtype)
    if new is None:
        return False
    node.target, node.args, node.kwargs = (
        aten.diagonal_scatter.default,
        (matrix, new, *target.args[1:]),
        target.kwargs,
    )
    matrix.replace_all_uses_with(node, lambda user: user > node)
    return True
