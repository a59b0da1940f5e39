"""Graphs whose sizes are symbols: the same at other values, and how large their tensors are."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from operator import le
from typing import Any, NamedTuple

from torch import fx

from snugfit._graph.nodes import Backward, NodeInfo
from snugfit._operators.values import TensorMetadata, instances
from snugfit._sizes.conditions import Values, evaluated
from snugfit._sizes.symbols import in_numbers, sizes_in


def mapped(graph: fx.Graph, function: Callable[[Any], Any]) -> fx.Graph:
    """A copy, with `function` applied to each node's arguments and value, inside custom `Function`s too."""

    @cache
    def copy_of(source: fx.Graph) -> fx.Graph:
        result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in source.nodes:
            args, kwargs = function(fx.map_arg((node.args, node.kwargs), copies.__getitem__))
            copy = copies[node] = result.create_node(node.op, node.target, args, kwargs, node.name)
            (info := NodeInfo(copy)).update(NodeInfo(node))
            info.tensor_meta = function(info.tensor_meta)
            if (own := info.function) is not None:
                info.function = replace(own, body=copy_of(own.body), backward=copied(own.backward))
            if info.body is not None:
                info.body = copy_of(info.body)
            if info.own_backward is not None:
                info.own_backward = copied(info.own_backward)
        return result

    @cache
    def copied(backward: Backward | None) -> Backward | None:
        if backward is None:
            return None
        return replace(backward, adjoints=[x._replace(graph=copy_of(x.graph)) for x in backward.adjoints])

    return copy_of(graph)


def with_numbers(graph: fx.Graph) -> fx.Graph:
    """A copy at the present sizes."""
    return mapped(graph, in_numbers)


class Extent(NamedTuple):
    """How large a graph's tensors are at some sizes."""

    lengths: tuple[int, ...]
    nbytes: tuple[int, ...]
    """Of all the tensors of each shape."""

    def is_within(self, other: "Extent") -> bool:
        """No tensor is longer along any dimension."""
        return all(map(le, self.lengths, other.lengths))

    def share_of(self, other: "Extent") -> float:
        return sum(self.nbytes) / max(sum(other.nbytes), 1) if self.nbytes else 1.0

    def least_share_of(self, other: "Extent") -> float:
        """Each tensor has at least this share of its bytes there."""
        return min((a / b for a, b in zip(self.nbytes, other.nbytes, strict=True) if b), default=1.0)


class Shapes:
    """Those of a graph's tensors that have a symbol, ready to be evaluated."""

    def __init__(self, values: Iterable[Any]) -> None:
        lengths, counts = dict[str, None](), Counter[str]()
        for value in instances(list(values), TensorMetadata):
            if sizes := list(map(repr, sizes_in(value.shape))):
                lengths.update(dict.fromkeys(sizes))
                plain = math.prod(each for each in value.shape if type(each) is int)
                counts["*".join(f"({each})" for each in sorted(sizes))] += plain * value.dtype.itemsize
        nbytes = (f"{count}*{product}" for product, count in counts.items())
        self._source = ", ".join(f"({''.join(f'{x}, ' for x in part)})" for part in (lengths, nbytes))

    def at(self, values: Values) -> Extent:
        return Extent(*evaluated(self._source, values))
