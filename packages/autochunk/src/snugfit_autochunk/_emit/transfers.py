"""Writes the copies to the host and back, and spreads each out so that it runs beside other work."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._run.transfers import HostMemory, to_device, to_host, wait
from snugfit_autochunk._search.program import Transfer
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.streaming import Streamed


class Transfers:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._parked: set[fx.Node] = set()
        """The storages that are only on the host. Each comes back for the first step that reads it whole."""

    def add(self, step: Transfer) -> None:
        """A storage that is on the host already is not sent again."""
        builder, storage = self._builder, step.node
        self._parked.discard(storage)
        if step.results:
            buffer = builder.allocate(storage, builder.value_of(storage), storage.name)
            self._copy(step, to_device, "to device", builder.on_host[storage], buffer)
            builder.latest[storage] = buffer
        elif storage not in builder.on_host:
            host = HostMemory.of(builder.program.facts.device)
            builder.on_host[storage] = self._copy(step, to_host, "to host", host, builder.current(storage))

    def park(self, positions: Iterable[int]) -> None:
        for send in map(self._builder.program.step_at, positions):
            self._park(send.node)

    @contextmanager
    def around(
        self, schedule: Schedule, start: int, end: int, streamed: Mapping[int, Streamed]
    ) -> Iterator[None]:
        """What these steps stream is on the host, and all else that they read is on the device."""
        for value in (value for value, each in streamed.items() if each.is_read):
            self._park(schedule.nodes[value])
        for value in (value for reads in schedule.reads[start:end] for value in reads):
            is_earlier = schedule.born[value] < start and value not in streamed
            if is_earlier and schedule.nodes[value] in self._parked:
                self.add(schedule.program.transfer(schedule.nodes[value], True))
        yield
        for value in (value for makes in schedule.makes[start:end] for value in makes):
            (self._parked.add if value in streamed else self._parked.discard)(schedule.nodes[value])

    def _park(self, storage: fx.Node) -> None:
        self.add(self._builder.program.transfer(storage, False))
        self._parked.add(storage)

    def _copy(self, step: Transfer, function: Any, kind: Any, source: Any, tensor: fx.Node) -> fx.Node:
        name = f"{step.node.name}_{function.__name__}"
        start = self._builder.add(step.node, function, (source, tensor), {}, name)
        end = self._builder.add(step.node, wait, (start, tensor), {}, "wait")
        NodeInfo(start).transfer, NodeInfo(end).transfer, NodeInfo(end).cost = kind, "wait", step.facts.cost
        NodeInfo(start).writes = NodeInfo(end).writes = [1] * bool(step.results)
        return start


def overlap_transfers(graph: fx.Graph, facts: GraphFacts) -> None:
    """A copy to the host starts once its tensor is complete. A copy back is waited for by its first reader.

    No tensor lives longer for that.
    """
    places = {node: at for at, node in enumerate(graph.nodes)}
    last_write: dict[fx.Node, fx.Node] = {}
    for node in places:
        last_write.update(dict.fromkeys(facts.nodes[node].writes, node))
        if node.target is to_host:
            tensor = node.all_input_nodes[-1]
            ready = max(tensor, last_write.get(facts.nodes[tensor].storage, tensor), key=places.__getitem__)
            while ready.next.target is operator.getitem:
                ready = ready.next
            if ready.next is not node:
                ready.append(node)
        elif node.target is wait and (start := node.all_input_nodes[0]).target is to_device:
            readers = [each for each in start.all_input_nodes[-1].users if places[each] > places[node]]
            if readers:
                min(readers, key=places.__getitem__).prepend(node)
            else:  # It was fetched ahead of its use, and then had to be parked.
                for each in (node, start, start.all_input_nodes[-1]):
                    graph.erase_node(each)
