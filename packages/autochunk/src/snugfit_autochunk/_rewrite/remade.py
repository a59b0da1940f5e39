"""A pure graph in which a large tensor is made again for a reader that comes long after the others.

A call that takes a derivative reads its first activations last. Each would stay whole across the chain of
segments, and so would its gradient. A copy has a gradient of its own, which ends at small tensors nearby.
"""

import operator
from typing import Any

from torch import fx

from snugfit.internal.effects import has_effect, is_operator
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import instances
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import TensorMetadata

# In operators, so that one loop could still span the readers; and as a share of the largest tensor.
_LONG, _LARGE = 48, 1 / 16
_MOST_REMADE = 256


def with_remade_tensors(source: fx.Graph) -> fx.Graph:
    return _Remaker(source).run()


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


class _Remaker:
    def __init__(self, source: fx.Graph) -> None:
        self._source, self._graph, self._now = source, fx.Graph(), 0
        self._copies: dict[fx.Node, fx.Node] = {}
        self._touched: dict[fx.Node, int] = {}
        self._roots: dict[fx.Node, fx.Node] = {}
        for node in source.nodes:
            self._roots[node] = self._roots[node.all_input_nodes[0]] if _is_view(node) else node
        values = {node: [*instances(NodeInfo(node).tensor_meta, TensorMetadata)] for node in source.nodes}
        sizes = {node: sum(each.nbytes for each in in_numbers(own)) for node, own in values.items()}
        made = [node for node in source.nodes if is_operator(node.target) and not _is_view(node)]
        least = max(map(sizes.__getitem__, made), default=0) * _LARGE
        # An index that is made again could differ by a rounding.
        self._large = {
            node
            for node in made
            if sizes[node] >= least and not has_effect(node)
            if all(each.dtype.is_floating_point for each in values[node])
        }

    def run(self) -> fx.Graph:
        for node in self._source.nodes:
            if not _is_view(node) and node.op != "output":
                self._now += 1
                cone = self._cone(node)
                for each in sorted(cone) if len(cone) <= _MOST_REMADE else ():
                    self._copy(each)
            self._copy(node)
        return self._graph

    def _cone(self, reader: fx.Node) -> set[fx.Node]:
        found, waiting = set(), list(reader.all_input_nodes)
        while waiting:
            root = self._roots[node := waiting.pop()]
            if node not in found and root in self._large and self._now - self._touched[root] > _LONG:
                found.add(node)
                waiting += node.all_input_nodes
        return found

    def _copy(self, node: fx.Node) -> None:
        self._copies[node] = self._graph.node_copy(node, self._latest)
        if not _is_view(node):
            self._touched.update({self._roots[each]: self._now for each in (node, *node.all_input_nodes)})

    def _latest(self, node: Any) -> fx.Node:
        """A view is taken again from the latest copy of its base."""
        if (
            _is_view(node)
            and self._latest(node.all_input_nodes[0]) is not self._copies[node].all_input_nodes[0]
        ):
            self._copy(node)
        return self._copies[node]
