"""Puts the operator where a model spells out `(points[:, None] - centres).abs().sum(-1)`."""

from typing import Any

import torch
from torch import fx

from snugfit.plugin import GraphFacts
from snugfit_example._operator import MANHATTAN

aten = torch.ops.aten


def use_manhattan(graph: fx.Graph, facts: GraphFacts) -> bool:
    changed = False
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        # In training, loops can divide the spelled-out form, but not a custom operator.
        if not total.meta.get("requires_grad") and (operands := _match(total, facts)):
            with graph.inserting_before(total):
                fused = graph.call_function(MANHATTAN, operands)
            fused.meta.update(total.meta)  # The module and the source line, for plans and errors.
            total.replace_all_uses_with(fused)  # snugfit removes what is then unused.
            changed = True
    return changed


def _match(total: fx.Node, facts: GraphFacts) -> tuple[fx.Node, fx.Node] | None:
    chain: list[Any] = [total]
    for op in (aten.abs.default, aten.sub.Tensor, aten.reshape.default):  # `[:, None]` arrives as a reshape.
        node = chain[-1].args[0]
        if node.target is not op or len(node.users) > 1:
            return None
        chain.append(node)
    summed, _, difference, column = chain
    points, centres = column.args[0], difference.args[1]
    if not isinstance(centres, fx.Node) or difference.kwargs or summed.kwargs:
        return None
    left, right, result = (facts.nodes[each].value for each in (points, centres, total))
    matrices = left.ndim == right.ndim == result.ndim == 2 and left.shape[1] == right.shape[1]
    if not matrices or facts.nodes[column].value.shape != (left.shape[0], 1, left.shape[1]):
        return None
    # The operator adds in its inputs' dtype, where `sum` would widen a 16-bit one.
    wide = left.dtype == right.dtype and left.dtype in (torch.float32, torch.float64)
    written = {storage for each in facts.nodes.values() for storage in each.writes}
    steady = not written & {facts.nodes[each].storage for each in (*chain[1:], points, centres)}
    return (points, centres) if summed.args[1] in ([-1], [2]) and wide and steady else None
