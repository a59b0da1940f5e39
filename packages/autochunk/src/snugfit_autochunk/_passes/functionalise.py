"""Turns `scores += bias` into `scores + bias` where nothing could tell, so that it can be looped over."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from snugfit._graph.effects import is_random, sibling
from snugfit._graph.emitter import if_known
from snugfit._graph.values import is_dense, memory_order, same_layout
from snugfit.plugin import GraphFacts, OpCall
from snugfit_autochunk._passes.editing import Editor, aten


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
    name, value = call.op.overloadpacket.__name__, facts.nodes[target].value
    if (
        not name.endswith("_")
        or storage[target].op == "placeholder"
        or is_random(call.op, call.args, call.kwargs)
    ):
        return False
    others = (each for each in sharers[storage[target]] if each is not target)
    if any(facts.nodes[target].lazy_bits):
        return False
    if not is_dense(value) or any(user > node for each in others for user in each.users):
        return False
    if call.op is aten.copy_.default:
        return _overwrite(node, target, facts)
    pure = aten.zeros_like.default if call.op is aten.zero_.default else sibling(call.op, name[:-1])
    if pure is None or torch.Tag.inplace_view in call.op.tags:
        return False
    found = if_known(OpCall(pure, call.args, call.kwargs))
    if found is None or found.aliases != (None,) or not same_layout(found.output, value):
        return False
    node.target = pure
    target.replace_all_uses_with(node, lambda user: user > node)
    return True


def _overwrite(node: fx.Node, target: fx.Node, facts: GraphFacts) -> bool:
    """`aten.copy` would keep the old values alive, and on a piece it clones the whole storage."""
    edit, source = Editor(node, facts), node.args[1]
    if not isinstance(source, fx.Node):
        return False
    value, given = edit.value(target), edit.value(source)
    if given.device != value.device or given.ndim > value.ndim:
        return False
    order = memory_order(value)
    spread = edit(aten.expand.default, edit.cast(source, value.dtype), list(value.shape))
    dense = edit(aten.clone.default, edit.permute(spread, order), memory_format=torch.contiguous_format)
    node.target, node.kwargs = aten.permute.default, {}
    node.args = dense, [order.index(dim) for dim in range(value.ndim)]
    target.replace_all_uses_with(node, lambda user: user > node)
    return True
