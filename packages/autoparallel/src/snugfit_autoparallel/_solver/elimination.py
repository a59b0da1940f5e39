"""Minimises a sum of vertex and edge costs, with no budget, by eliminating one vertex at a time.

Networks are nearly series-parallel, so the tables stay small and the minimum is exact. Where a table
would be too large, the vertex is minimised separately in several tables (mini-buckets). Every value is
then still a lower bound, but the choices may not reach it.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from snugfit_autoparallel._solver.parts import Array
from snugfit_autoparallel._solver.variables import Variables

# Holds four vertices of 25 choices each.
_MAX_TABLE_SIZE = 400_000


@dataclass(frozen=True)
class _Bucket:
    """Sums some terms over `scope`, and leaves their minimum over `vertex` as a new term."""

    vertex: int
    scope: tuple[int, ...]
    terms: list[int]


@dataclass(frozen=True)
class Minimum:
    """A lower bound on the sum, choices that try to reach it, and the tables behind both."""

    value: float
    choices: list[int]
    terms: list[Array]
    tables: list[Array]


class Elimination:
    """An order of elimination. The terms are the owners of variables, and then one for each bucket."""

    def __init__(self, variables: Variables) -> None:
        self._sizes = variables.sizes
        self._offsets = variables.offsets
        self._scopes = list(variables.scopes)
        self._owner_count = len(self._scopes)
        self._buckets: list[_Bucket] = []
        self._schedule()

    def _schedule(self) -> None:
        """Always eliminates the vertex whose table is smallest."""
        terms: dict[int, set[int]] = {vertex: set() for vertex in range(len(self._sizes))}
        for term, scope in enumerate(self._scopes):
            for vertex in scope:
                terms[vertex].add(term)
        queue = sorted((self._table_size(terms[vertex]), vertex) for vertex in terms)
        while queue:
            size, vertex = heapq.heappop(queue)
            if vertex not in terms or size != self._table_size(terms[vertex]):
                continue
            for group in self._partition(terms.pop(vertex)):
                scope = self._union(group)
                self._buckets.append(_Bucket(vertex, scope, group))
                self._scopes.append(tuple(other for other in scope if other != vertex))
                for other in self._scopes[-1]:
                    terms[other] = terms[other].difference(group) | {len(self._scopes) - 1}
                    heapq.heappush(queue, (self._table_size(terms[other]), other))

    def _partition(self, terms: set[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for term in sorted(terms, key=lambda term: (-len(self._scopes[term]), term)):
            for group in groups:
                if self._table_size([*group, term]) <= max(_MAX_TABLE_SIZE, self._table_size(group)):
                    group.insert(0, term)  # Small terms first keep the partial sums small.
                    break
            else:
                groups.append([term])
        return groups

    def _union(self, terms: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted({vertex for term in terms for vertex in self._scopes[term]}))

    def _table_size(self, terms: Iterable[int]) -> int:
        return math.prod(self._sizes[vertex] for vertex in self._union(terms))

    def _shape(self, term: int, bucket: _Bucket) -> list[int]:
        return [self._sizes[vertex] if vertex in self._scopes[term] else 1 for vertex in bucket.scope]

    def minimise(self, costs: Array) -> Minimum:
        """Minimises the sum of `costs`, one for each variable, over the variables that a plan takes."""
        terms = np.split(costs, self._offsets[1:-1])
        tables = []
        for bucket in self._buckets:
            first, *rest = (terms[term].reshape(self._shape(term, bucket)) for term in bucket.terms)
            tables.append(sum(rest, first))
            terms.append(tables[-1].min(axis=bucket.scope.index(bucket.vertex)))

        choices = [0] * len(self._sizes)
        totals: dict[int, Array] = {}
        for bucket, table in zip(self._buckets[::-1], tables[::-1], strict=True):
            index = tuple(slice(None) if each == bucket.vertex else choices[each] for each in bucket.scope)
            totals[bucket.vertex] = totals.get(bucket.vertex, 0) + table[index]
            choices[bucket.vertex] = int(totals[bucket.vertex].argmin())
        value = sum(float(term) for term, scope in zip(terms, self._scopes, strict=True) if not scope)
        return Minimum(value, choices, terms, tables)

    def floors(self, minimum: Minimum) -> Array:
        """For each variable, a lower bound on the sum of any plan that takes it."""
        floors = [np.asarray(minimum.value)] * len(self._scopes)
        for index, bucket in reversed(list(enumerate(self._buckets))):
            result = self._owner_count + index
            inside = minimum.terms[result]
            outside = floors[result] - np.where(np.isinf(inside), 0.0, inside)
            table = minimum.tables[index] + outside.reshape(self._shape(result, bucket))
            for term in bucket.terms:
                others = (axis for axis, each in enumerate(bucket.scope) if each not in self._scopes[term])
                floors[term] = table.min(axis=tuple(others))
        return np.concatenate([floor.ravel() for floor in floors[: self._owner_count]])
