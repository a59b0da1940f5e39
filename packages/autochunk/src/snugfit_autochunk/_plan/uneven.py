"""The nodes of a plan that may take more memory at smaller sizes, and so are priced again for each call."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import fx

from snugfit.internal.effects import is_operator
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import freeze, substitute
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import GraphFacts, OpCall
from snugfit_autochunk._emit.loop import Loop


class Need(NamedTuple):
    """Of the nodes of one kind."""

    temporary_bytes: int
    lasting_bytes: int = 0
    """What all of them together keep for the backward pass."""


class UnevenNodes:
    def __init__(self, graph: fx.Graph, facts: GraphFacts) -> None:
        self._device, self._price = facts.device, facts.price
        places, kinds = {node: at for at, node in enumerate(graph.nodes)}, defaultdict(list)
        for node, known in zip(graph.nodes, facts.nodes.values(), strict=True):
            rule = node.target.piece_size if isinstance(node.target, Loop) else None
            if known.cost.is_uneven or (rule is not None and rule.is_loose):
                kinds[_kind(node)].append(node)
        self._kinds = [(nodes[0], [places[each] for each in nodes]) for nodes in kinds.values()]

    def needs(self) -> list[Need]:
        """At the present sizes."""
        return [self._need(node, len(places)) for node, places in self._kinds]

    def peaks(self, facts: GraphFacts) -> list[int]:
        return [max(facts.timeline[at] for at in places) for _, places in self._kinds]

    def _need(self, node: fx.Node, count: int) -> Need:
        if isinstance(node.target, Loop):
            return Need(node.target.cost(self._device).temporary_bytes)
        if is_operator(node.target):
            return Need(self._price(in_numbers(_call_of(node))).temporary_bytes)
        results, cost = NodeInfo(node).outcome(_values(node.args))  # type: ignore[misc]
        return Need(cost.temporary_bytes, count * sum(each.nbytes for each in results))


def _values(arguments: Any) -> Any:
    return in_numbers(substitute(arguments, fx.Node, lambda each: NodeInfo(each).tensor_meta))


def _call_of(node: fx.Node) -> OpCall:
    return OpCall(
        node.target, *substitute((node.args, node.kwargs), fx.Node, lambda n: NodeInfo(n).tensor_meta)
    )


def _kind(node: fx.Node) -> Any:
    """Equal for the same work in repeated layers."""
    if not isinstance(loop := node.target, Loop):
        return (
            _call_of(node) if is_operator(node.target) else (type(node.target), NodeInfo(node).kind or node)
        )
    places = {each: f"%{at}" for at, each in enumerate(loop.body.nodes)}
    inputs = [NodeInfo(each).tensor_meta for each in loop.body.find_nodes(op="placeholder")[1:]]
    steps = [
        (
            _kind(each) if isinstance(each.target, Loop) else NodeInfo(each).kind or each.target,
            each.args,
            each.kwargs,
        )
        for each in loop.body.nodes
        if each.op == "call_function"
    ]
    return freeze([loop.extent, loop.chunk, inputs, substitute(steps, fx.Node, places.__getitem__)])
