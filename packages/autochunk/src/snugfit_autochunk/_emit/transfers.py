"""Writes the copies to the host and back, and spreads each out so that it runs beside other work."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._run.transfers import HostMemory, to_device, to_host, wait
from snugfit_autochunk._search.program import Operation, Transfer


class Transfers:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._on_host: dict[fx.Node, fx.Node] = {}
        self._parked: set[fx.Node] = set()

    def add(self, step: Transfer) -> None:
        """A storage that is on the host already is not sent again."""
        builder, storage = self._builder, step.node
        self._parked.discard(storage)
        if step.results:
            buffer = builder.allocate(storage, builder.value_of(storage), storage.name)
            self._copy(step, to_device, "to device", self._on_host[storage], buffer)
            builder.latest[storage] = buffer
        elif storage not in self._on_host:
            host = HostMemory.of(builder.program.facts.device)
            self._on_host[storage] = self._copy(step, to_host, "to host", host, builder.current(storage))

    def before(self, steps: Sequence[Operation], parked: Iterable[int]) -> None:
        """Parks what these steps have no room for. It comes back only for a step that reads it."""
        program = self._builder.program
        for send in map(program.step_at, parked):
            self.add(cast(Transfer, send))
            self._parked.add(send.node)
        for step in steps if self._parked else ():
            for operand in () if isinstance(step, Transfer) else step.operands:
                if operand.storage in self._parked:
                    self.add(program.transfer(operand.storage, True))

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
