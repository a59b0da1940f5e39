"""What CUDA's caching allocator would reserve for a graph, by replaying its allocations on a model of it.

The allocator keeps freed segments, and can serve a request only from one that is large enough. A plan whose
tensors come in many large sizes so reserves far more than it ever has alive. On a full card the allocator
gives its empty segments back, but a small tensor that was cut from a large segment holds all of that one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import fx

from snugfit.internal.devices import hardware
from snugfit.plugin import GraphFacts
from snugfit_autochunk._emit.loop import Loop

# The allocator's constants. Requests of up to 1 MiB have a pool of their own, which stays small.
_MIB = 1 << 20
_SMALL, _OWN_SEGMENT, _SHARED_SEGMENT, _GRANULE = _MIB, 10 * _MIB, 20 * _MIB, 2 * _MIB
MOST_RESERVED = 1.1
# Below this the allocator's 20 MiB segments decide the reserve, not the plan.
SMALLEST_BUDGET = 256 << 20
# A later call starts with the segments that the one before it left.
_CALLS, _MOST_ROUNDS, _LARGE_SHARE = 3, 8, 8
# A release waits for the card, and what follows it is allocated anew.
_MOST_PRECAUTIONS = 64


def reserved_bytes(graph: fx.Graph, facts: GraphFacts) -> int:
    """Starting from an empty cache."""
    return _Allocator().replay(_requests(graph, facts))


def insert_releases(graph: fx.Graph, facts: GraphFacts, budget: int | None) -> None:
    """Where the card is short, empties the cache before each tensor that would hold too large a segment.

    The graph is final after this: `facts` does not know the new nodes.
    """
    budget = facts.peak_bytes if budget is None else budget
    if not hardware(facts.device).caches_segments or budget < SMALLEST_BUDGET:
        return
    requests, limit = list(_requests(graph, facts)), budget * MOST_RESERVED
    reserve = _Allocator().replay(requests)
    if reserve <= limit or not (places := _places(requests, limit)):
        return
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        short = graph.call_function(is_short, (facts.device, reserve))
    for node in places:
        with graph.inserting_before(node):
            graph.call_function(release_cache, (short,))


def is_short(device: torch.device, wanted_bytes: int) -> bool:
    return hardware(device).is_short_of(wanted_bytes)


def release_cache(is_needed: bool) -> None:
    if is_needed:
        torch.cuda.empty_cache()


def _places(requests: Sequence[_Request], limit: float) -> set[fx.Node]:
    """A release moves what follows it, so the replay is repeated. The best round wins."""
    if _Allocator(limit).replay([*requests] * _CALLS) <= limit:
        return set()
    # Workspaces are known only by their bounds, so the replay may miss where a large tensor really lands.
    places = {each.maker for each in requests if each.outlives and each.size > limit / _LARGE_SHARE}
    places = places if len(places) <= _MOST_PRECAUTIONS else set()
    best, least = places, math.inf
    for _ in range(_MOST_ROUNDS):
        allocator = _Allocator(limit)
        if (reserve := allocator.replay([*requests] * _CALLS, places)) < least:
            best, least = places, reserve
        if allocator.blamed <= places:
            break
        places = places | allocator.blamed
    return best


@dataclass(eq=False)
class _Request:
    maker: fx.Node
    """A node of the whole graph, never one of a loop's body."""
    size: int
    outlives: bool = False
    """Whether it is still alive after its maker."""


@dataclass(eq=False)
class _Segment:
    number: int
    size: int
    opener: fx.Node | None = None
    """The node that last took a block of it when all of it was free."""


@dataclass(eq=False)
class _Block:
    segment: _Segment
    offset: int
    size: int


class _Allocator:
    def __init__(self, limit: float = math.inf) -> None:
        self._reserved = self._segments = 0
        self.blamed = set[fx.Node]()
        """The nodes that opened a segment whose unused part took the reserve past `limit`."""
        self._limit, self._free = limit, list[_Block]()

    def replay(self, requests: Iterable[_Request], releases: Container[fx.Node] = ()) -> int:
        """The largest reserve. The cache is emptied before each node of `releases`."""
        most, running, held = 0, None, dict[_Request, _Block]()
        for request in requests:
            if request in held:
                self._give_back(held.pop(request))
                continue
            if request.maker is not running and (running := request.maker) in releases:
                self._release()
            held[request] = self._take(request.maker, request.size)
            most = max(most, self._reserved)
        return most

    def _take(self, maker: fx.Node, size: int) -> _Block:
        block = min(
            (each for each in self._free if each.size >= size), key=lambda each: each.size, default=None
        )
        if block is None:
            block = self._new(_SHARED_SEGMENT if size < _OWN_SEGMENT else -(-size // _GRANULE) * _GRANULE)
        else:
            self._free.remove(block)
            if block.size == block.segment.size:
                block.segment.opener = maker
        if block.size - size > _SMALL:
            self._free.append(_Block(block.segment, block.offset + size, block.size - size))
            block.size = size
        return block

    def _new(self, size: int) -> _Block:
        if self._reserved + size > self._limit:
            self._release()
            excess = self._reserved + size - self._limit
            for unused in sorted(self._free, key=lambda each: -each.size):
                if excess > 0 and unused.segment.opener is not None:
                    self.blamed.add(unused.segment.opener)
                    excess -= unused.size
        self._reserved, self._segments = self._reserved + size, self._segments + 1
        return _Block(_Segment(self._segments, size), 0, size)

    def _give_back(self, block: _Block) -> None:
        self._free = sorted([*self._free, block], key=lambda each: (each.segment.number, each.offset))
        for left, right in reversed(list(pairwise(self._free))):
            if left.segment is right.segment and left.offset + left.size == right.offset:
                left.size += right.size
                self._free.remove(right)

    def _release(self) -> None:
        self._reserved -= sum(each.size for each in self._free if each.size == each.segment.size)
        self._free = [each for each in self._free if each.size < each.segment.size]


def _requests(graph: fx.Graph, facts: GraphFacts, loop: fx.Node | None = None) -> Iterator[_Request]:
    """Each comes twice: when it is made, and when it is freed. The results are dropped at the end."""
    last_use = {
        facts.nodes[used].storage: node for node in graph.nodes for used in (node, *node.all_input_nodes)
    }
    dying: dict[fx.Node, list[fx.Node]] = {}
    for storage, node in last_use.items():
        dying.setdefault(node, []).append(storage)
    held: dict[fx.Node, _Request] = {}
    for node in graph.nodes:
        known, maker = facts.nodes[node], loop or (node.args[0] if node.target is operator.getitem else node)
        if isinstance(node.target, Loop):
            for trip, _ in reversed(list(node.target.trips(facts.device))):
                yield from _requests(node.target.body, trip, maker)
        else:
            # The analysis adds 1 MiB to a large request, for a block that is not split.
            scratch = _Request(maker, known.cost.temporary_bytes - _MIB)
            held[node] = _Request(maker, known.allocated_bytes - _MIB, loop is None)
            yield from (each for each in (scratch, held[node], scratch) if each.size > _SMALL)
        freed = (held.pop(storage) for storage in dying.get(node, ()) if storage in held)
        yield from (each for each in freed if each.size > _SMALL)
