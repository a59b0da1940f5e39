"""What a trace of the example call says about the model."""

from collections.abc import Container

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Analysed, Trace


def weight_uses(trace: Analysed, names: Container[str]) -> list[list[str]]:
    """For each operator that reads any of these weights, in order, their names."""
    facts, uses = trace.facts.nodes, []
    for node in trace.graph.nodes:
        if node.op == "call_function" and facts[node].storage.op != "placeholder":
            read = (NodeInfo(facts[each].storage).weight_name or "" for each in node.all_input_nodes)
            if used := [name for name in read if name in names]:
                uses.append(used)
    return uses


def mixes_precisions(trace: Trace, dtype: torch.dtype) -> bool:
    """Whether a wider tensor, such as one that a buffer promoted, meets a weight where that would fail."""
    if trace.capture.gap is not None and "dtype" in trace.capture.gap.reason:
        return True
    facts = trace.facts.nodes

    def is_weight(node: fx.Node) -> bool:
        return bool(NodeInfo(facts[node].storage).is_parameter) and facts[node].value.dtype == dtype

    def is_wider(node: fx.Node) -> bool:
        other = getattr(facts[node].value, "dtype", dtype)
        return other.is_floating_point and other.itemsize > dtype.itemsize and facts[node].value.ndim > 0

    strict = (
        n
        for n in trace.graph.nodes
        if torch.Tag.pointwise not in getattr(n.target, "tags", [torch.Tag.pointwise])
    )
    inputs = (node.all_input_nodes for node in strict if facts[node].cost.flops)
    return any(any(map(is_weight, each)) and any(map(is_wider, each)) for each in inputs)
