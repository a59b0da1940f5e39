"""What the memory of autograd's own training step is made of."""

from itertools import accumulate

from torch import fx

from snugfit.internal.graphs import give_results, new_gradients
from snugfit.plugin import GraphFacts


def itemised(eager: GraphFacts) -> dict[str, int]:
    """The fields of a `TrainingStep` that say so."""
    nodes, facts = list(eager.nodes), eager.nodes
    turn = next(at for at, node in enumerate(nodes) if node.target is give_results)
    results = {facts[node].storage for node in nodes[turn].all_input_nodes}
    gradients = new_gradients(facts)
    last = {
        facts[used].storage: at for at, node in enumerate(nodes) for used in (node, *node.all_input_nodes)
    }
    saved = {node for node in nodes[:turn] if last.get(node, 0) > turn} - results
    lasting = saved | results | gradients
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
        "gradient_bytes": total(gradients),
        "backward_bytes": max(passing[turn:]),
    }
