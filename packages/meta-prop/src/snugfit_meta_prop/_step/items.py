"""What the memory of autograd's own training step is made of."""

from __future__ import annotations

from itertools import accumulate

from torch import fx

from snugfit._graph.steps import give_gradient, give_results
from snugfit.plugin import GraphFacts


def itemised(eager: GraphFacts) -> dict[str, int]:
    """The fields of a `TrainingStep` that say so."""
    nodes, facts = list(eager.nodes), eager.nodes
    turn = next(at for at, node in enumerate(nodes) if node.target is give_results)
    results = {facts[node].storage for node in nodes[turn].all_input_nodes}
    staying = {facts[node].storage for node in nodes[-1].all_input_nodes}
    given = {facts[node.all_input_nodes[0]].storage for node in nodes if node.target is give_gradient}
    last = {
        facts[used].storage: at for at, node in enumerate(nodes) for used in (node, *node.all_input_nodes)
    }
    saved = {node for node in nodes[:turn] if last.get(node, 0) > turn} - results
    lasting = saved | results | (given & staying)
    changes = [0] * (len(nodes) + 1)
    for at, node in enumerate(nodes):
        if node in lasting:
            changes[at] += facts[node].allocated_bytes
            changes[last[node] + 1] -= facts[node].allocated_bytes
    passing = [peak - held for peak, held in zip(eager.timeline, accumulate(changes), strict=False)]

    def total(storages: set[fx.Node]) -> int:
        return sum(facts[node].allocated_bytes for node in storages)

    return {
        "saved_bytes": total(saved),
        "gradient_bytes": total(given & staying),
        "backward_bytes": max(passing[turn:]),
    }
