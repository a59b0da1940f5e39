"""When a GPU finishes a graph, given that Python has to launch each call first.

The counts are in launches of an element-wise operator. They were timed line by line in seven plans on an
H200.
"""

import operator
from dataclasses import dataclass

from torch import fx

from snugfit._graph.effects import is_operator
from snugfit._graph.facts import GraphFacts, NodeFacts
from snugfit._graph.nodes import Cost, NodeInfo
from snugfit._graph.steps import give_gradient
from snugfit._hardware.devices import hardware

# A view, a product, a convolution, a generated kernel, and an operator that is written in Python.
_VIEW, _PRODUCT, _CONVOLUTION, _FUNCTION, _CUSTOM = 0.2, 1.6, 3.5, 2.6, 5.5
# Of checking that a trace holds, of each input in that, and of handing a gradient to autograd.
_CALL, _INPUT, _GRADIENT = 15.0, 0.6, 2.0


@dataclass(frozen=True)
class LoopCost(Cost):
    launches: float = 0.0


def launches_in(facts: GraphFacts) -> float:
    return sum(_launches_of(node, known) for node, known in facts.nodes.items())


def launched_seconds(facts: GraphFacts) -> float:
    """Python runs ahead during long kernels, so short ones after them wait for nothing."""
    unit = hardware(facts.device).rates.python_seconds
    python = device = unit * (_CALL + _INPUT * sum(node.op == "placeholder" for node in facts.nodes))
    for node, known in facts.nodes.items():
        launches = _launches_of(node, known)
        start = max(device, python + unit * min(launches, _FUNCTION))
        python += unit * launches
        device = max(start + known.cost.seconds * (NodeInfo(node).transfer != "collective"), python)
    return device


def _launches_of(node: fx.Node, known: NodeFacts) -> float:
    target, cost = node.target, known.cost
    if target is give_gradient:
        return _GRADIENT
    if isinstance(cost, LoopCost):
        return cost.launches
    if not cost.seconds or target is operator.getitem:
        return 0
    if not is_operator(target):
        return _FUNCTION
    if known.storage is not node and not known.writes:
        return _VIEW
    if getattr(target, "namespace", None) != "aten":
        return _CUSTOM
    if cost.flops <= known.allocated_bytes or len(node.all_input_nodes) < 2:
        return 1
    return _CONVOLUTION if known.call and "padding" in known.call.named() else _PRODUCT
