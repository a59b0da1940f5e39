"""Integers that depend on a loop's position."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from snugfit_autochunk._graphs import PlanInfo


class Index:
    """A constant plus multiples of nodes. Being linear, `stop - start` simplifies to a plain number."""

    def __init__(self, terms: Mapping[fx.Node, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: Index | int) -> Index | int:
        other = other if isinstance(other, Index) else Index({}, other)
        sums = {
            node: self.terms.get(node, 0) + other.terms.get(node, 0) for node in {**self.terms, **other.terms}
        }
        terms = {node: factor for node, factor in sums.items() if factor}
        return Index(terms, self.constant + other.constant) if terms else self.constant + other.constant

    def __mul__(self, factor: int) -> Index | int:
        return Index({node: each * factor for node, each in self.terms.items()}, self.constant * factor) + 0

    def __neg__(self) -> Index | int:
        return self * -1

    def __sub__(self, other: Index | int) -> Index | int:
        return self + -other

    def __rsub__(self, other: int) -> Index | int:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


class Arithmetic:
    """Makes the nodes for indices in one graph, each expression once."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._made: dict[tuple[Any, ...], fx.Node] = {}

    def _call(self, function: Any, *args: fx.Node | int, name: str | None = None) -> fx.Node:
        if (function, *args) not in self._made:
            node = self._made[function, *args] = self._graph.create_node(
                "call_function", function, args, name=name
            )
            PlanInfo(node).is_named = name is not None
        return self._made[function, *args]

    def node(self, index: Index | int) -> fx.Node | int:
        if isinstance(index, int):
            return index
        total: fx.Node | int = 0
        for node, factor in [*sorted(index.terms.items(), key=lambda term: -term[1]), (None, index.constant)]:
            if total == 0:
                total = self._term(node, factor)
            elif factor:
                sign = operator.add if factor > 0 else operator.sub
                total = self._call(sign, total, self._term(node, abs(factor)))
        return total

    def _term(self, node: fx.Node | None, factor: int) -> fx.Node | int:
        if node is None:
            return factor
        return node if factor == 1 else self._call(operator.mul, node, factor)

    def apply(
        self, function: Callable[[int, int], int], index: Index | int, number: int, name: str | None = None
    ) -> Index | int:
        """`min`, `max`, floor division, or a product with a size whose sign is not known."""
        if isinstance(index, int):
            return function(index, number)
        return Index({self._call(function, self.node(index), number, name=name): 1})
