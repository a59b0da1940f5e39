"""When each storage is freed, and so how much memory is in use at each node."""

import operator
from collections.abc import Callable, Mapping
from itertools import accumulate

from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo, give_results
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import Cost, GraphFacts, NodeFacts
from snugfit_meta_prop._autodiff.nodes import StepInfo
from snugfit_meta_prop._autodiff.opaque import PulledBack, Recorded


def timeline_of(graph: fx.Graph, facts: Mapping[fx.Node, NodeFacts]) -> tuple[list[int], list[fx.Node]]:
    """The peak at each node; and the node at the overall peak, followed by the storages then alive."""
    nodes = list(graph.nodes)
    freed_after = _last_uses(nodes, facts)
    live = _live_bytes(nodes, freed_after, lambda node: facts[node].allocated_bytes)
    timeline = [
        held + facts[node].cost.temporary_bytes + _fast_path_bytes(node, facts[node])
        for node, held in zip(nodes, live, strict=True)
    ]
    peak = max(range(len(nodes)), key=timeline.__getitem__)
    alive = [node for node in nodes[:peak] if facts[node].allocated_bytes and freed_after[node] >= peak]
    return timeline, [nodes[peak], *sorted(alive, key=lambda node: -facts[node].allocated_bytes)]


def least_peak_of(facts: GraphFacts) -> int:
    """The peak without the bytes that are in doubt."""
    nodes = list(facts.nodes)

    def least(node: fx.Node) -> int:
        size = facts.nodes[node].allocated_bytes
        return 0 if not size or _is_upper_bound(node) else hardware(facts.device).without_remainder(size)

    live = _live_bytes(nodes, _last_uses(nodes, facts.nodes), least)
    costs = (Cost() if StepInfo(node).is_upper_bound else facts.nodes[node].cost for node in nodes)
    return max(held + c.temporary_bytes - c.doubtful_bytes for held, c in zip(live, costs, strict=True))


def _is_upper_bound(node: fx.Node) -> bool:
    """The caller's cotangents may be expanded numbers. What runs under a tape is only bounded."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_taped = isinstance(maker.target, Recorded | PulledBack)
    return is_taped or maker.target is give_results or StepInfo(node).is_upper_bound


def _live_bytes(
    nodes: list[fx.Node], freed_after: Mapping[fx.Node, int], size_of: Callable[[fx.Node], int]
) -> list[int]:
    changes = [*map(size_of, nodes), 0]
    for storage, at in freed_after.items():
        changes[at + 1] -= size_of(storage)
    return list(accumulate(changes[:-1]))


def _fast_path_bytes(node: fx.Node, facts: NodeFacts) -> int:
    """Torch's attention modules are traced on their slow path. The fast one, which eager takes, stores the
    scores, and with a mask copies of them. A rewritten graph has no `held_until`, and runs as traced."""
    if not NodeInfo(node).eager_stores_scores or not NodeInfo(node).held_until or facts.call is None:
        return 0
    call = in_numbers(facts.call)
    (query, key), mask = call.inputs[:2], call["attn_mask"]
    masked = mask is not None or call["is_causal"]
    if not masked and query.device.type == "cuda" and query.shape[-1] % 8 == 0:
        return 0
    scores = query.numel // max(query.shape[-1], 1) * key.shape[-2]
    as_booleans = mask.numel if mask is not None else query.shape[-2] * key.shape[-2] * masked
    copies = 1 if not masked else 4 if query.device.type == "cuda" else 2
    return scores * query.dtype.itemsize * copies + as_booleans + 2 * query.nbytes


def _last_uses(nodes: list[fx.Node], facts: Mapping[fx.Node, NodeFacts]) -> dict[fx.Node, int]:
    """A captured graph also says how long the model's own variables hold each storage."""
    position = {node.name: at for at, node in enumerate(nodes)}
    last: dict[fx.Node, int] = {}
    for at, node in enumerate(nodes):
        for used in (node, *node.all_input_nodes):
            last[facts[used].storage] = at
    for node in nodes:
        if (until := NodeInfo(node).held_until) and node in last:
            last[node] = max(last[node], position.get(until, 0))
    return last
