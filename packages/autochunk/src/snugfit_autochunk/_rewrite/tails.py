"""Moves the arithmetic that finishes a loss or a metric to the end of the graph.

It reads a finished sum, so no loop can reach past it. Between two readers of one tensor, it keeps that whole.
"""

from torch import fx

from snugfit.internal.effects import has_effect, is_operator, is_random
from snugfit.internal.operators import instances
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import GraphFacts, TensorMetadata
from snugfit_autochunk._graphs import written_storages

# A tensor with this many times fewer elements than the largest costs nothing to keep.
_TINY = 4096


def sink_tails(graph: fx.Graph, facts: GraphFacts) -> bool:
    def elements(node: fx.Node) -> int:
        return sum(each.numel for each in instances(in_numbers(facts.nodes[node].value), TensorMetadata))

    written, sizes = written_storages(facts), {node: elements(node) for node in graph.nodes}
    most, first = max(max(sizes.values()) // _TINY, 1), graph.output_node()
    tail, moved = {first}, False
    for node in reversed(list(graph.nodes)):
        if not is_operator(node.target) or not tail.issuperset(node.users) or not node.all_input_nodes:
            continue
        touched = [facts.nodes[each].storage for each in (node, *node.all_input_nodes)]
        is_pure = not (has_effect(node) or is_random(node.target, node.args, node.kwargs))
        if is_pure and written.isdisjoint(touched) and all(sizes[each] <= most for each in (node, *touched)):
            moved |= node.next is not first
            first.prepend(node)
            tail.add(first := node)
    return moved
