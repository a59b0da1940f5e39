"""Shrinks a cost graph. A plan of the result costs exactly what its expansion costs.

1. Vertices of one kind are tied into one, and parallel edges are merged.
2. Forbidden choices are dropped, and so are those that no choice of some neighbour allows.
3. A trivial vertex with at most two neighbours is folded away. For each choice of the neighbours it
   takes its fastest choice, and among equals the one of least memory. Looking at both sides is what
   lets a chain of views pass any split through. Forks and joins stay, since following one of their
   neighbours would lose plans.
4. A choice is dropped if another is as fast and as small whatever the neighbours choose.

Only tying can lose the fastest plan. Folding can lose plans that are slower but smaller.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from snugfit_autoparallel._solver.parts import Array, Edge, Holding, Vertex

# Times that differ by rounding alone count as equal, so that memory decides between them.
_EQUAL_TIME = 1 + 1e-12


@dataclass(frozen=True)
class _Costs:
    """Seconds, and bytes by lifetime, with an axis for each vertex that they depend on."""

    seconds: Array
    held: dict[tuple[int, int], Array]

    @staticmethod
    def of(owner: Vertex | Edge) -> _Costs:
        held: dict[tuple[int, int], Array] = {}
        for holding in owner.holdings:
            if holding.start < holding.stop and holding.nbytes.any():
                span = holding.start, holding.stop
                held[span] = held.get(span, 0) + holding.nbytes.astype(np.int64)
        return _Costs(owner.seconds.astype(np.float64), held)

    def __add__(self, other: _Costs) -> _Costs:
        held = dict(self.held)
        for span, nbytes in other.held.items():
            held[span] = held[span] + nbytes if span in held else nbytes
        return _Costs(self.seconds + other.seconds, held)

    def map(self, function: Callable[[Array], Array]) -> _Costs:
        return _Costs(function(self.seconds), {span: function(each) for span, each in self.held.items()})

    def at(self, *index: Array) -> _Costs:
        return self.map(lambda array: array[index])

    def byte_steps(self) -> Array:
        total = np.zeros(self.seconds.shape)
        for (start, stop), nbytes in self.held.items():
            total += nbytes * float(stop - start)
        return total

    def holdings(self) -> list[Holding]:
        return [Holding(nbytes, *span) for span, nbytes in self.held.items()]


Simplified = tuple[list[Vertex], list[Edge], Callable[[Sequence[int]], list[int]]]
"""With the way back from their choices to those of the original."""


class _Simplifier:
    """The graph while it shrinks. Vertices go by the index of the first of their kind."""

    def __init__(self, vertices: Sequence[Vertex], edges: Sequence[Edge]) -> None:
        firsts: dict[Hashable, int] = {}
        self.leaders = [
            index if vertex.kind is None else firsts.setdefault(vertex.kind, index)
            for index, vertex in enumerate(vertices)
        ]
        self.own: dict[int, _Costs] = {}
        self.trivial = set(self.leaders)
        for leader, vertex in zip(self.leaders, vertices, strict=True):
            costs = _Costs.of(vertex)
            self.own[leader] = self.own[leader] + costs if leader in self.own else costs
            if not vertex.is_trivial:
                self.trivial.discard(leader)
        # links[a][b] has a's choices on its first axis; links[b][a] is its transpose.
        self.links: dict[int, dict[int, _Costs]] = {vertex: {} for vertex in self.own}
        # The original number of each choice that is left.
        self.labels = {vertex: np.arange(len(costs.seconds)) for vertex, costs in self.own.items()}
        # For each folded vertex: its neighbours, and its original choice by their original choices.
        self.folds: list[tuple[int, list[int], Array]] = []
        for edge in edges:
            self._add_edge(self.leaders[edge.source], self.leaders[edge.target], _Costs.of(edge))

    def _add_edge(self, source: int, target: int, costs: _Costs) -> None:
        if source == target:
            self.own[source] += costs.map(np.diagonal)
        elif target in self.links[source]:
            self._set_edge(source, target, self.links[source][target] + costs)
        elif costs.held or costs.seconds.any():
            self._set_edge(source, target, costs)

    def _set_edge(self, source: int, target: int, costs: _Costs) -> None:
        self.links[source][target] = costs
        self.links[target][source] = costs.map(np.transpose)

    def _keep(self, vertex: int, kept: Array) -> None:
        self.own[vertex] = self.own[vertex].at(kept)
        self.labels[vertex] = self.labels[vertex][kept]
        for neighbour, costs in self.links[vertex].items():
            self._set_edge(vertex, neighbour, costs.at(kept))

    def drop_choices(self, find_kept: Callable[[int], Array]) -> bool:
        """Drops choices until none can be; false if that would leave a vertex with none."""
        pending = set(self.own)
        while pending:
            vertex = pending.pop()
            kept = find_kept(vertex)
            if not kept.any():
                return False
            if not kept.all():
                self._keep(vertex, kept)
                pending.update(self.links[vertex])
        return True

    def allowed(self, vertex: int) -> Array:
        kept: Array = np.isfinite(self.own[vertex].seconds)
        for costs in self.links[vertex].values():
            kept &= np.isfinite(costs.seconds).any(axis=1)
        return kept

    def undominated(self, vertex: int) -> Array:
        kept = self.allowed(vertex)
        parts = [self.own[vertex].map(lambda array: array[:, None]), *self.links[vertex].values()]
        with np.errstate(invalid="ignore"):
            # loss[a, b] is the most time that taking b instead of a can add.
            loss = sum(_worst_loss(part.seconds) for part in parts)
        pairs = np.argwhere((loss <= 0) & ~np.eye(len(kept), dtype=bool))[::-1]
        for nbytes in (each for part in parts for each in part.held.values()):
            if len(pairs):
                pairs = pairs[(nbytes[pairs[:, 1]] <= nbytes[pairs[:, 0]]).all(axis=1)]
        for worse, better in pairs.tolist():
            if kept[better]:
                kept[worse] = False
        return kept

    def fold_trivial_vertices(self) -> None:
        while foldable := [vertex for vertex in sorted(self.trivial) if len(self.links[vertex]) <= 2]:
            for vertex in foldable:
                self._fold(vertex)

    def _fold(self, vertex: int) -> None:
        self.trivial.remove(vertex)
        if not self.links[vertex]:
            return  # With nobody to carry its costs, it stays.
        own, links, labels = self.own.pop(vertex), self.links.pop(vertex), self.labels.pop(vertex)
        mine, *theirs = np.ix_(*map(np.arange, (len(labels), *(len(self.labels[each]) for each in links))))
        seconds, memory = own.seconds[mine], own.byte_steps()[mine]
        for costs, index in zip(links.values(), theirs, strict=True):
            seconds, memory = seconds + costs.seconds[mine, index], memory + costs.byte_steps()[mine, index]
        best = np.where(seconds <= seconds.min(axis=0) * _EQUAL_TIME, memory, np.inf).argmin(axis=0)

        total = own.at(best)
        for (neighbour, costs), index in zip(links.items(), theirs, strict=True):
            total += costs.at(best, index[0])
            del self.links[neighbour][vertex]
        neighbours = list(links)
        if len(neighbours) == 1:
            self.own[neighbours[0]] += total
        else:
            self._add_edge(neighbours[0], neighbours[1], total)

        table = np.zeros([self.labels[each][-1] + 1 for each in neighbours], dtype=np.intp)
        table[np.ix_(*(self.labels[each] for each in neighbours))] = labels[best]
        self.folds.append((vertex, neighbours, table))

    def build(self) -> Simplified:
        places = {vertex: place for place, vertex in enumerate(self.own)}
        edges = [
            Edge(places[vertex], places[neighbour], costs.seconds, costs.holdings())
            for vertex, links in self.links.items()
            for neighbour, costs in links.items()
            if vertex < neighbour
        ]
        vertices = [Vertex(costs.seconds, costs.holdings()) for costs in self.own.values()]
        expand = partial(_expand, self.labels, self.folds[::-1], self.leaders)
        return vertices, edges, expand


def _worst_loss(seconds: Array) -> Array:
    """By [a, b], the largest `seconds[b] - seconds[a]` over the columns that allow a."""
    differences = seconds[None] - seconds[:, None]
    if (forbidden := np.isinf(seconds)).any():
        differences = np.where(forbidden[:, None], -np.inf, differences)
    worst: Array = differences.max(axis=2)
    return worst


def _expand(
    labels: dict[int, Array],
    folds: Iterable[tuple[int, list[int], Array]],
    leaders: Sequence[int],
    choices: Sequence[int],
) -> list[int]:
    chosen = {vertex: int(labels[vertex][choice]) for vertex, choice in zip(labels, choices, strict=True)}
    for vertex, neighbours, table in folds:
        chosen[vertex] = int(table[tuple(chosen[each] for each in neighbours)])
    return [chosen[leader] for leader in leaders]


def simplify(vertices: Sequence[Vertex], edges: Sequence[Edge]) -> Simplified | None:
    """None where tying is seen to forbid every plan."""
    simplifier = _Simplifier(vertices, edges)
    if not simplifier.drop_choices(simplifier.allowed):
        return None
    simplifier.fold_trivial_vertices()
    return simplifier.build() if simplifier.drop_choices(simplifier.undominated) else None
