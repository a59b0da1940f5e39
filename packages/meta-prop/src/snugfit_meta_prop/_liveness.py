"""When each storage is freed, and so how much memory is in use at each node."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from snugfit.plugin import NodeFacts, TensorMetadata


def timeline_of(graph: fx.Graph, facts: Mapping[fx.Node, NodeFacts]) -> tuple[list[int], list[fx.Node]]:
    """The peak at each node; and the node at the overall peak, followed by the storages then alive."""
    nodes = list(graph.nodes)
    freed_after = _last_uses(nodes, facts)
    tracked = [node for node in nodes if node.op == "call_function" and node.meta.get("requires_grad")]
    for node in tracked:
        for kept in (node, *node.all_input_nodes):
            freed_after[facts[kept].storage] = len(nodes) - 1
    releases = [0] * len(nodes)
    for storage, at in freed_after.items():
        releases[at] += facts[storage].allocated_bytes
    timeline, live = [], 0
    for at, node in enumerate(nodes):
        live += facts[node].allocated_bytes
        timeline.append(live + facts[node].cost.temporary_bytes + _fast_path_bytes(node, facts[node]))
        live -= releases[at]
    if tracked:
        timeline[-1] += _backward_bound(nodes, tracked, facts)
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


def _backward_bound(nodes: list[fx.Node], tracked: list[fx.Node], facts: Mapping[fx.Node, NodeFacts]) -> int:
    """An upper bound on what a backward pass adds to a forward that keeps every tensor.

    Autograd may have saved any temporary. Each weight gets a gradient, and the widest operator holds
    gradients for its inputs and output, twice while they are accumulated.
    """

    def size(node: fx.Node) -> int:
        value = facts[node].value
        return value.nbytes if isinstance(value, TensorMetadata) else 0

    saved = sum(facts[node].cost.temporary_bytes for node in tracked)
    leaves = sum(
        size(n) for n in nodes if n.op in ("placeholder", "get_attr") and n.meta.get("requires_grad")
    )
    widest = max(facts[n].cost.temporary_bytes + sum(map(size, (n, *n.all_input_nodes))) for n in tracked)
    return saved + leaves + 2 * widest
