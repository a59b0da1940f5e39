"""Finds the gradients that autograd would leave as None, because a custom backward returned None.

A planned graph goes on with zeros, but an optimizer treats a weight with no gradient differently.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import fx

from snugfit.internal.graphs import Absence, NodeInfo, give_gradient


def absent_gradients(joint: fx.Graph) -> Callable[[frozenset[Absence]], set[int]]:
    """From the results that were None so far, to the targets of the gradients that stem only from those."""

    @lru_cache(maxsize=1024)
    def targets(absences: frozenset[Absence]) -> set[int]:
        present: dict[fx.Node, bool] = {}
        for node in joint.nodes:
            sources = [present[each] for each in node.all_input_nodes if each in present]
            arguments: Any = node.args
            if node.target is operator.getitem and (arguments[0].target, arguments[1]) in absences:
                present[node] = False
            elif sources or NodeInfo(node).is_seed:
                present[node] = any(sources) or not sources
        given = (node for node in joint.nodes if node.target is give_gradient)
        return {node.args[0] for node in given if not present.get(node, True)}

    return targets
