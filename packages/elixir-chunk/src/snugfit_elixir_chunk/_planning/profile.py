"""What a trace of the example call says about the model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import fx

from snugfit._fit.traces import Trace

# A loss outside the model commonly holds a log-softmax and two gradients, each as large as the output.
_FOR_AN_OUTER_LOSS = 3


def weight_uses(trace: Trace, names: Mapping[str, str]) -> list[list[str]]:
    """For each operator that reads weights, in order, their names. `names` maps aliases to those."""
    facts, uses = trace.facts.nodes, []
    for node in trace.graph.nodes:
        if node.op == "call_function" and facts[node].storage.op != "placeholder":
            paths = (facts[each].storage.meta.get("state", "") for each in node.all_input_nodes)
            if used := [names[path] for path in paths if path in names]:
                uses.append(used)
    return uses


def output_allowance(trace: Trace) -> int:
    """Room beside a call's peak: for the previous result, mostly still alive, and for an outer loss."""
    facts = trace.facts.nodes
    outputs = trace.graph.output_node().all_input_nodes
    size = sum(facts[storage].allocated_bytes for storage in {facts[each].storage for each in outputs})
    learning = [facts[each].value for each in outputs if each.meta.get("requires_grad")]
    has_outer_loss = bool(learning) and all(value.numel > 1 for value in learning)
    return size * (1 + _FOR_AN_OUTER_LOSS * has_outer_loss)


def mixes_precisions(trace: Trace, dtype: torch.dtype) -> bool:
    """Whether a wider tensor, such as one that a buffer promoted, meets a weight where that would fail."""
    if trace.capture.gap is not None and "dtype" in trace.capture.gap.reason:
        return True
    facts = trace.facts.nodes

    def is_weight(node: fx.Node) -> bool:
        return bool(facts[node].storage.meta.get("is_parameter")) and facts[node].value.dtype == dtype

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
