"""What a trace of the example call says about the model."""

from collections.abc import Container

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Analysed


def weight_uses(trace: Analysed, names: Container[str]) -> list[list[str]]:
    """For each operator that reads any of these weights, in order, their names."""
    facts, uses = trace.facts.nodes, []
    for node in trace.graph.nodes:
        if node.op == "call_function" and facts[node].storage.op != "placeholder":
            read = (NodeInfo(facts[each].storage).weight_name or "" for each in node.all_input_nodes)
            if used := [name for name in read if name in names]:
                uses.append(used)
    return uses
