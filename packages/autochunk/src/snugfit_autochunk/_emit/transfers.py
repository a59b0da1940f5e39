"""Writes the copies to the host and back, and spreads each out so that it runs beside other work."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._run.transfers import addressed, to_device, to_host, wait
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
            start = builder.add(
                storage, to_device, (builder.on_host[storage], buffer), {}, f"{storage.name}_to_device"
            )
            NodeInfo(start).transfer = "to device"
            self._wait(step, start, buffer)
            builder.latest[storage] = buffer
        elif storage not in builder.on_host:
            tensor = builder.current(storage)
            builder.on_host[storage] = builder.to_host(storage, to_host, "to host", tensor)
            self._wait(step, builder.on_host[storage], tensor)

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
                if NodeInfo(schedule.steps[start].node).takes_from_host:
                    self._address(schedule.nodes[value])
                else:
                    self.add(schedule.program.transfer(schedule.nodes[value], True))
        yield
        for value in (value for makes in schedule.makes[start:end] for value in makes):
            (self._parked.add if value in streamed else self._parked.discard)(schedule.nodes[value])

    def _park(self, storage: fx.Node) -> None:
        self.add(self._builder.program.transfer(storage, False))
        self._parked.add(storage)

    def _address(self, storage: fx.Node) -> None:
        builder, value = self._builder, self._builder.value_of(storage)
        node = builder.add(storage, addressed, (builder.on_host[storage], value.dtype), {}, storage.name)
        builder.latest[storage], NodeInfo(node).tensor_meta = node, value

    def _wait(self, step: Transfer, start: fx.Node, tensor: fx.Node) -> None:
        end = self._builder.add(step.node, wait, (start, tensor), {}, "wait")
        NodeInfo(end).transfer, NodeInfo(end).cost = "wait", step.facts.cost
        NodeInfo(start).writes = NodeInfo(end).writes = [1] * bool(step.results)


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
