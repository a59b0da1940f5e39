"""What CUDA's caching allocator would reserve for a graph, by replaying its allocations on a model of it.

The allocator keeps freed segments, and can serve a request only from one that is large enough. A plan whose
tensors come in many large sizes so reserves far more than it ever has alive.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from torch import fx

from snugfit.plugin import GraphFacts
from snugfit_autochunk._emit.loop import Loop

# The allocator's constants. Requests of up to 1 MiB have a pool of their own, which stays small.
_MIB = 1 << 20
_SMALL, _OWN_SEGMENT, _SHARED_SEGMENT, _GRANULE = _MIB, 10 * _MIB, 20 * _MIB, 2 * _MIB


def reserved_bytes(graph: fx.Graph, facts: GraphFacts) -> int:
    """Starting from an empty cache."""
    allocator = _Allocator()
    _replay(graph, facts, allocator)
    return allocator.reserved


@dataclass(eq=False)
class _Block:
    segment: int
    offset: int
    size: int


class _Allocator:
    def __init__(self) -> None:
        self.reserved = 0
        self._free: list[_Block] = []

    def take(self, counted: int) -> _Block | None:
        """`counted` is as the analysis has it, with 1 MiB added to a large request for an unsplit block."""
        size = counted - _MIB
        if size <= _SMALL:
            return None
        block = min(
            (each for each in self._free if each.size >= size), key=lambda each: each.size, default=None
        )
        if block is None:
            length = _SHARED_SEGMENT if size < _OWN_SEGMENT else -(-size // _GRANULE) * _GRANULE
            block = _Block(self.reserved, 0, length)
            self.reserved += length
        else:
            self._free.remove(block)
        if block.size - size > _SMALL:
            self._free.append(_Block(block.segment, block.offset + size, block.size - size))
            block.size = size
        return block

    def give_back(self, block: _Block | None) -> None:
        if block is None:
            return
        self._free = sorted([*self._free, block], key=lambda each: (each.segment, each.offset))
        for left, right in reversed(list(pairwise(self._free))):
            if left.segment == right.segment and left.offset + left.size == right.offset:
                left.size += right.size
                self._free.remove(right)


def _replay(graph: fx.Graph, facts: GraphFacts, allocator: _Allocator) -> None:
    last_use = {
        facts.nodes[used].storage: node for node in graph.nodes for used in (node, *node.all_input_nodes)
    }
    dying: dict[fx.Node, list[fx.Node]] = {}
    for storage, node in last_use.items():
        dying.setdefault(node, []).append(storage)
    held: dict[fx.Node, _Block | None] = {}
    for node in graph.nodes:
        known = facts.nodes[node]
        if isinstance(node.target, Loop):
            for trip, _ in reversed(list(node.target.trips(facts.device))):
                _replay(node.target.body, trip, allocator)
        else:
            scratch = allocator.take(known.cost.temporary_bytes)
            held[node] = allocator.take(known.allocated_bytes)
            allocator.give_back(scratch)
        for storage in dying.get(node, ()):
            allocator.give_back(held.pop(storage, None))
