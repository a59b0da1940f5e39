"""When each storage is freed, and so how much memory is in use at each node."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from snugfit.plugin import NodeFacts


def timeline_of(graph: fx.Graph, facts: Mapping[fx.Node, NodeFacts]) -> tuple[list[int], list[fx.Node]]:
    """The peak at each node; and the node at the overall peak, followed by the storages then alive."""
    nodes = list(graph.nodes)
    freed_after = _last_uses(nodes, facts)
    releases = [0] * len(nodes)
    for storage, at in freed_after.items():
        releases[at] += facts[storage].allocated_bytes
    timeline, live = [], 0
    for at, node in enumerate(nodes):
        live += facts[node].allocated_bytes
        timeline.append(live + facts[node].cost.temporary_bytes + _fast_path_bytes(node, facts[node]))
        live -= releases[at]
    peak = max(range(len(nodes)), key=timeline.__getitem__)
    alive = [node for node in nodes[:peak] if facts[node].allocated_bytes and freed_after[node] >= peak]
    return timeline, [nodes[peak], *sorted(alive, key=lambda node: -facts[node].allocated_bytes)]


def _fast_path_bytes(node: fx.Node, facts: NodeFacts) -> int:
    """Torch's attention modules are traced on their slow path. The fast one, which eager takes, stores the
    scores, and with a mask copies of them. A rewritten graph has no `held_until`, and runs as traced."""
    if not node.meta.get("eager_stores_scores") or "held_until" not in node.meta or facts.call is None:
        return 0
    (query, key), mask = facts.call.inputs[:2], facts.call["attn_mask"]
    masked = mask is not None or facts.call["is_causal"]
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
        if "held_until" in node.meta and node in last:
            last[node] = max(last[node], position.get(node.meta["held_until"], 0))
    return last
