"""Gives a finished graph the nodes that fetch its offloaded weights, and that release them.

A fetch is for one operator's weights, which any layout has room for, and lasts until the next. So the graph
does not depend on where the weights are. Views are made again after each fetch, and none outlives it.

A node that might keep a weight or write into it is given the offloaded tensor itself, with nothing held.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from typing import Any

from torch import fx

from snugfit.internal.effects import is_foreign, is_operator
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.sizes import only_numbers
from snugfit.plugin import GraphFacts, TensorMetadata
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._graphs import PlanInfo, operator_of, written_storages
from snugfit_autochunk._run.fetches import fetch, fetch_for_loop, release, release_after_loop, unshared
from snugfit_autochunk._run.pieces import copy_next
from snugfit_autochunk._run.transfers import wait

_INERT = (operator.getitem, wait, copy_next)


def insert_fetches(graph: fx.Graph, facts: GraphFacts) -> set[frozenset[int]]:
    """Returns the positions of the inputs that are needed together. `facts` does not know the new nodes."""
    inputs = graph.find_nodes(op="placeholder")
    weights = {node: at for at, node in enumerate(inputs) if NodeInfo(node).is_fetched}
    if not weights:
        return set()
    with only_numbers():
        writer = _FetchWriter(graph, facts, weights, written_storages(facts))
        writer.run()
    return writer.together


class _FetchWriter:
    """`weights` has the offloaded placeholders, each with the position of the plan's input behind it."""

    def __init__(
        self, graph: fx.Graph, facts: GraphFacts, weights: Mapping[fx.Node, int], written: Collection[fx.Node]
    ) -> None:
        self._graph, self._facts, self._weights, self._written = graph, facts, weights, written
        self._roots: dict[fx.Node, fx.Node] = {}
        """For each offloaded value: the node to fetch, which is itself or what it is a view of."""
        self._plain: dict[fx.Node, fx.Node] = {}
        """What stands for those, until the next fetch."""
        self.together: set[frozenset[int]] = set()
        self.is_closed = True
        """No node of it needs the blocks for itself, so a hold can last throughout."""

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if node not in self._facts.nodes:
                continue
            read = [each for each in node.all_input_nodes if each in self._roots]
            if self._is_view(node, read):
                self._roots[node] = self._roots[read[0]]
                continue
            with self._graph.inserting_before(node):
                self._visit(node, read)
            if self._storage(node) in self._weights:
                self._roots[node] = node
        for node, root in reversed(self._roots.items()):
            if node is not root and not node.users:
                self._graph.erase_node(node)

    def _visit(self, node: fx.Node, read: Sequence[fx.Node]) -> None:
        if isinstance(node.target, Loop):
            self._loop(node, node.target, read)
        elif node.op != "call_function":
            self._release()
        elif not self._only_reads(node, read):
            self._release()
            self.is_closed = False
        elif read:
            if not all(self._roots[each] in self._plain for each in read):
                self._fetch(fetch, read)
                self.together.add(frozenset(self._weights[self._storage(each)] for each in read))
            may_be_view = is_operator(node.target) and operator_of(node).is_view and node.args[0] in read
            self._give_plain(node, read)
            if may_be_view:
                self._unshare(node)

    def _storage(self, node: fx.Node) -> fx.Node:
        return self._facts.nodes[node].storage

    def _results(self, node: fx.Node) -> list[fx.Node]:
        return [node, *(each for each in node.users if each.target is operator.getitem)]

    def _is_view(self, node: fx.Node, read: Sequence[fx.Node]) -> bool:
        """Of one weight and of nothing else, so that it can be made at any time."""
        if len(read) != 1 or node.target is operator.getitem:
            return len(read) == 1
        known = self._facts.nodes[node]
        if known.call is None or len(known.call.inputs) != 1 or known.writes or is_foreign(known.call.op):
            return False
        results = [node] if isinstance(known.value, TensorMetadata) else self._results(node)[1:]
        return bool(results) and all(self._storage(each) is self._storage(read[0]) for each in results)

    def _only_reads(self, node: fx.Node, read: Sequence[fx.Node]) -> bool:
        """It runs no code of the user's, and leaves no trace of a weight."""
        if any(self._storage(each) in self._written for each in read):
            return False
        if read and any(self._storage(each) in self._weights for each in self._results(node)):
            return False
        if is_operator(node.target):
            return not is_foreign(node.target)
        is_arithmetic = isinstance(self._facts.nodes[node].value, int)
        is_inert = is_arithmetic or node.target in _INERT or NodeInfo(node).transfer is not None
        return PlanInfo(node).is_compiled or (is_inert and not read)

    def _loop(self, node: fx.Node, loop: Loop, read: Sequence[fx.Node]) -> None:
        """The loop that runs is a copy, as analysis may still read the other."""
        body, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        body.output(body.graph_copy(loop.body, copies))
        node.target = loop = copy(loop)
        arguments: Any = node.args
        loop.body, operands = body, zip(body.find_nodes(op="placeholder")[1:], arguments, strict=True)
        storages = {inner: self._storage(outer) for inner, outer in operands if outer in self._roots}
        inside = _FetchWriter(
            body,
            next(loop.trips(self._facts.device))[0],
            {inner: self._weights[storage] for inner, storage in storages.items()},
            [inner for inner, storage in storages.items() if storage in self._written],
        )
        inside.run()
        self.together |= inside.together
        self.is_closed &= inside.is_closed
        if not (read and inside.is_closed):
            self._release()
            return
        self._fetch(fetch_for_loop, read)
        self._give_plain(node, read)
        self._plain = {}
        with self._graph.inserting_after(node):
            self._graph.call_function(release_after_loop)

    def _fetch(self, how: Callable[..., Any], read: Sequence[fx.Node]) -> None:
        roots = tuple(dict.fromkeys(self._roots[each] for each in read))
        call = self._graph.create_node("call_function", how, roots, name="fetched")
        self._plain = {
            root: self._graph.create_node("call_function", operator.getitem, (call, at), name=root.name)
            for at, root in enumerate(roots)
        }

    def _release(self) -> None:
        if self._plain:
            self._graph.call_function(release)
            self._plain = {}

    def _give_plain(self, node: fx.Node, read: Sequence[fx.Node]) -> None:
        for each in read:
            node.replace_input_with(each, self._plain_of(each))

    def _plain_of(self, node: fx.Node) -> fx.Node:
        if node in self._roots and node not in self._plain:
            self._plain[node] = self._graph.node_copy(node, self._plain_of)
        return self._plain.get(node, node)

    def _unshare(self, node: fx.Node) -> None:
        """The node becomes the check, so that its readers stay as they are."""
        made = self._graph.node_copy(node)
        node.target, node.args, node.kwargs = unshared, (made, node.args[0]), {}
