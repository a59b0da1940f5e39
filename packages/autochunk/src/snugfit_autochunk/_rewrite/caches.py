"""Sends each tensor of a call's cache to the host once it is complete, and returns that copy in its place."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.layouts import dense_like, is_dense
from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._run.caches import SLACK, CachePool, leave, left
from snugfit_autochunk._run.transfers import wait
from snugfit_autochunk._search.program import Program


def leave_cache_on_host(graph: fx.Graph, facts: GraphFacts, cached: Sequence[int]) -> GraphFacts:
    """`cached` has positions among the results. One that shares its memory with another stays."""
    program, output = Program(graph, facts), graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    places = {node: at for at, node in enumerate(graph.nodes)}
    sharing = Counter(facts.nodes[each].storage for each in results if isinstance(each, fx.Node))
    last_reader = {each.storage: step.node for step in program.operations for each in step.operands}
    for at in cached:
        tensor, storage = results[at], facts.nodes[results[at]].storage
        if sharing[storage] > 1 or not program.can_move(storage) or not program.value(tensor).numel:
            continue
        value = dense_like(program.value(tensor))

        def add(after: fx.Node, target: Any, *args: Any, origin: fx.Node = tensor) -> fx.Node:
            while after.next.target is operator.getitem:
                after = after.next
            with graph.inserting_after(after):
                NodeInfo(node := graph.call_function(target, args)).update(NodeInfo(origin).provenance())
            return node

        reader = max(tensor, last_reader.get(storage, tensor), key=places.__getitem__)
        whole = (
            tensor if is_dense(program.value(tensor)) else add(tensor, torch.ops.aten.clone.default, tensor)
        )
        start = add(whole, leave, CachePool.of(facts.device), whole)
        end = add(start if reader is tensor else reader, wait, start, whole)
        results[at] = add(output.prev, left, start)
        NodeInfo(start).transfer, NodeInfo(end).transfer = "to host", "wait"
        NodeInfo(start).host_share = 2 * SLACK  # The caller holds the previous call's until this one ends.
        NodeInfo(end).cost, NodeInfo(results[at]).tensor_meta = Cost(seconds=program.transfer_seconds), value
    output.args = (tuple(results),)
    return analyse(graph, facts.device)
