"""A backward operator that gives an input's gradient and its weights' becomes two.

A loop over the batch makes the first in pieces and adds up the others, and one operator cannot do both.
"""

import operator
from typing import Any

from torch import fx

from snugfit.internal.graphs import Editor
from snugfit.internal.operators import named_arguments, operators, positional
from snugfit.plugin import GraphFacts

_WITH_MASKS = set(
    operators(
        "native_layer_norm_backward.default _fused_rms_norm_backward.default convolution_backward.default"
    )
)


def split_gradients(graph: fx.Graph, facts: GraphFacts) -> bool:
    changed = False
    for node in [each for each in graph.nodes if each.target in _WITH_MASKS]:
        named = named_arguments(node.target, node.args, node.kwargs)
        first, *others = named["output_mask"]
        if first and any(others):
            masks = [True, *[False] * len(others)], [False, *others]
            calls = (positional(node.target, {**named, "output_mask": mask}) for mask in masks)
            editor = Editor(node, facts)
            parts = [editor(node.target, *args, **kwargs) for args, kwargs in calls]
            for item in [each for each in node.users if each.target is operator.getitem]:
                at: Any = item.args[1]
                item.replace_all_uses_with(parts[at > 0][at])
            changed = True
    return changed
