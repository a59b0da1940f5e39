"""Parts each collective into a start and a wait, and moves them apart as far as the budget allows.

A start goes up until enough work lies before its first reader, which prefetches a weight. A wait goes down to
that reader. The few operators that only finish a gradient and hand it over go down with it.
"""

import operator
import statistics
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo, Outcome, give_gradient, give_results
from snugfit.internal.ranks import finish, is_collective, is_ordered
from snugfit.plugin import Cost, GraphFacts, TensorMetadata

# A start is early by its own time and by that of this many others, which may be queued before it.
_QUEUED = 6
_LONGEST_TAIL, _MOST_SHARE = 8, 8


def overlapping(facts: GraphFacts) -> list[fx.Node]:
    calls = ((node, known.call) for node, known in facts.nodes.items() if is_collective(node.target))
    return [node for node, call in calls if call and call["overlaps"]]


def room_to_overlap(facts: GraphFacts, budget: int) -> int:
    """What a search should leave of the budget: enough for a queue of the usual collectives."""
    sizes = sorted(
        _held_bytes(facts, node) + facts.nodes[node].allocated_bytes for node in overlapping(facts)
    )
    return min(_QUEUED * sizes[len(sizes) * 3 // 4], budget // _MOST_SHARE) if sizes else 0


def _held_bytes(facts: GraphFacts, node: fx.Node) -> int:
    """Until it has been waited for: its operands, and the backend's own buffers."""
    storages = {facts.nodes[each].storage for each in node.all_input_nodes}
    return (
        sum(facts.nodes[each].allocated_bytes for each in storages) + facts.nodes[node].cost.temporary_bytes
    )


def staging() -> tuple[None]:
    """A node's target. Its result stands for the buffers that the backend holds."""
    return (None,)


def overlap_collectives(graph: fx.Graph, facts: GraphFacts, limit: int) -> None:
    _Scheduler(graph, facts, limit).run()


class _Scheduler:
    """A place is the position of the node that something now comes before."""

    def __init__(self, graph: fx.Graph, facts: GraphFacts, limit: int) -> None:
        self._graph, self._facts, self._nodes = graph, facts, list(graph.nodes)
        self._places = {node: at for at, node in enumerate(self._nodes)}
        self._spare = limit - np.array(facts.timeline, dtype=np.int64)
        self._chosen, self._moved = overlapping(facts), set[fx.Node]()
        work = (
            0 if is_collective(node.target) else known.cost.seconds for node, known in facts.nodes.items()
        )
        self._clock = [0.0, *accumulate(work)]
        self._queue = _QUEUED * statistics.mean(map(self._seconds, self._chosen))

    def _seconds(self, node: fx.Node) -> float:
        return self._facts.nodes[node].cost.seconds

    def run(self) -> None:
        ends = {node: self._sink(node) for node in self._chosen}
        starts, floors = {}, [0, 0]
        for node in (each for each in self._nodes if is_collective(each.target)):
            # An ordered one must not pass another, and it is no use for a gather to.
            kind = is_ordered(node.target)
            if node in ends and (start := self._hoist(node, floors[kind])):
                starts[node], floors[kind] = start, start[0]
            elif kind:
                floors[kind] = self._places[node] + 1
        # At one place the waits come first, as the starts count on the memory that they free.
        waiting, starting = (self._markers(each.values()) for each in (ends, starts))
        for node, (place, heads) in starts.items():
            for each in (*heads, node):
                starting[place].prepend(each)
        for node, (place, tail) in ends.items():
            with self._graph.inserting_before(waiting[place]):
                self._split(node)
            for each in tail:
                waiting[place].prepend(each)
        for each in (*waiting.values(), *starting.values()):
            self._graph.erase_node(each)

    def _markers(self, moves: Iterable[tuple[int, object]]) -> dict[int, fx.Node]:
        markers = {}
        for place in {place for place, _ in moves}:
            with self._graph.inserting_before(self._nodes[place]):
                markers[place] = self._graph.call_function(staging)
        return markers

    def _hoist(self, node: fx.Node, floor: int) -> tuple[int, list[fx.Node]] | None:
        """With the operators just before it that only prepare a weight for it."""
        heads = self._heads(node)
        place = own = self._places[(heads or [node])[0]]
        moving = [*heads, node]
        sources = {each for one in moving for each in one.all_input_nodes}.difference(moving)
        if not self._moved.isdisjoint(sources):
            return None
        storages = {self._facts.nodes[each].storage for each in sources}
        size = sum(
            self._facts.nodes[x].allocated_bytes + self._facts.nodes[x].cost.temporary_bytes for x in moving
        )
        wanted = self._clock[own] - self._seconds(node) - self._queue
        while place > floor and self._clock[place] > wanted and self._spare[place - 1] >= size:
            before = self._nodes[place - 1]
            if before in sources or before.op == "placeholder" or self._blocks(before, storages):
                break
            place -= 1
        while place < own and self._nodes[place].target is operator.getitem:
            place += 1
        self._spare[place:own] -= size
        return (place, heads) if place < own else None

    def _heads(self, node: fx.Node) -> list[fx.Node]:
        heads: list[fx.Node] = []
        while (before := (heads or [node])[0].prev).op == "call_function" and not is_collective(
            before.target
        ):
            known = self._facts.nodes[before]
            if known.call is None or known.writes or not before.users or set(before.users) - {node, *heads}:
                break
            heads.insert(0, before)
        sources = {each for one in (*heads, node) for each in one.all_input_nodes}.difference(heads)
        return heads if all(each.op == "placeholder" for each in sources) else []

    def _blocks(self, node: fx.Node, storages: set[fx.Node]) -> bool:
        return node.target is give_results or not storages.isdisjoint(self._facts.nodes[node].writes)

    def _sink(self, node: fx.Node) -> tuple[int, list[fx.Node]]:
        tail, facts = self._tail(node), self._facts.nodes
        moving = {node, *tail}
        self._moved.update(moving)
        storages = {facts[each].storage for one in moving for each in one.all_input_nodes}
        size = facts[node].cost.temporary_bytes + sum(facts[each].allocated_bytes for each in storages)
        size += sum(facts[each].allocated_bytes + facts[each].cost.temporary_bytes for each in tail)
        start = place = self._places[node] + 1
        wanted = self._clock[place] + self._seconds(node) + self._queue
        while self._clock[place] < wanted and self._spare[place] >= size:
            after = self._nodes[place]
            is_reader = after not in moving and not moving.isdisjoint(after.all_input_nodes)
            if is_reader or after.op == "output" or (after not in moving and self._blocks(after, storages)):
                break
            place += 1
        while place > start and self._nodes[place].target is operator.getitem:
            place -= 1
        self._spare[start:place] -= size
        return place, [each for each in tail if self._places[each] < place]

    def _tail(self, node: fx.Node) -> list[fx.Node]:
        """All that depends on it, if that only finishes one gradient and hands it over."""
        tail: list[fx.Node] = []
        while len(tail) < _LONGEST_TAIL and node.target is not give_gradient:
            users = [each for each in node.users if each.op != "output"]
            if len(users) != 1 or len((node := users[0]).all_input_nodes) != 1 or is_collective(node.target):
                return []
            tail.append(node)
        return tail if node.target is give_gradient else []

    def _split(self, node: fx.Node) -> None:
        graph, known = self._graph, self._facts.nodes[node]
        held: list[Any] = list(node.all_input_nodes)
        end = graph.create_node("call_function", finish, (), {}, "wait")
        if size := known.cost.temporary_bytes:
            value = TensorMetadata((size,), (1,), torch.uint8, self._facts.device)
            with graph.inserting_after(node):
                buffers = graph.call_function(staging)
            with graph.inserting_after(buffers):
                held.append(graph.call_function(operator.getitem, (buffers, 0)))
            NodeInfo(buffers).outcome = lambda _: Outcome((value,), Cost())
        node.args, end.args = (*node.args[:-1], False), (node, *held)
        NodeInfo(node).transfer, NodeInfo(end).transfer = "collective", "wait"
