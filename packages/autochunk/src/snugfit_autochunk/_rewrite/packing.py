"""Moves the copies that pack parts of one tensor for several collectives before the first of them.

No loop crosses a collective, so that tensor would have to exist whole beside the collective's buffers. Then
one loop can make it and pack it instead.
"""

from collections import defaultdict

import torch
from torch import fx

from snugfit.internal.ranks import is_ordered
from snugfit.plugin import GraphFacts

_COPIES = torch.ops.aten.clone.default, torch.ops.aten.contiguous.default


def pack_together(graph: fx.Graph, facts: GraphFacts) -> bool:
    known, has_changed = facts.nodes, False
    packs = defaultdict[fx.Node, dict[fx.Node, fx.Node]](dict)
    for node in (each for each in graph.nodes if is_ordered(each.target)):
        if (copy := known[node.all_input_nodes[0]].storage).target in _COPIES:
            packs[known[copy.all_input_nodes[0]].storage].setdefault(copy, node)
    written = {each for one in known.values() for each in one.writes} if packs else ()
    for source, collectives in packs.items():
        if len(collectives) < 2 or source.op == "placeholder" or source in written:
            continue
        views = [each for each in graph.nodes if known[each].storage is source]
        if {user for each in views for user in each.users}.difference(views) == collectives.keys():
            first = min(collectives.values())
            for each in sorted(x for x in (*views, *collectives) if x > first):
                first.prepend(each)
                has_changed = True
    return has_changed
