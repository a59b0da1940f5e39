"""Spells out a loss whose scalar result keeps the memory of all its terms, as `mse_loss` does on CPU.

The search takes a result to be as large after a loop as without one, so it would see no gain in dividing it.
"""

from __future__ import annotations

from torch import fx

from snugfit._graph.values import named_arguments, positional
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten

_LOSSES = {
    aten.mse_loss.default,
    aten.smooth_l1_loss.default,
    aten.huber_loss.default,
    aten.binary_cross_entropy.default,
}
_UNREDUCED, _TOTALS = 0, {1: aten.mean.default, 2: aten.sum.default}


def spell_out_losses(graph: fx.Graph, facts: GraphFacts) -> bool:
    changed = False
    for node in [node for node in graph.nodes if node.target in _LOSSES]:
        known, named = facts.nodes[node], named_arguments(node.target, node.args, node.kwargs)
        if named["reduction"] in _TOTALS and known.allocated_bytes > facts.rounded(known.value.nbytes):
            edit = Editor(node, facts)
            args, kwargs = positional(node.target, {**named, "reduction": _UNREDUCED})
            node.replace_all_uses_with(edit(_TOTALS[named["reduction"]], edit(node.target, *args, **kwargs)))
            changed = True
    return changed
