"""The sharding problem as numbers: a choice at each vertex, and what choices and pairs of them cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from snugfit_autoparallel._solver.parts import Edge, Vertex
from snugfit_autoparallel._solver.simplify import simplify


@dataclass(frozen=True, eq=False)
class Origin:
    """The graph that another was simplified from, and the way back to its choices."""

    graph: CostGraph
    expand: Callable[[Sequence[int]], list[int]]


@dataclass(frozen=True, eq=False)
class CostGraph:
    """Vertices and edges. A plan is a sequence with one choice for each vertex."""

    vertices: Sequence[Vertex]
    edges: Sequence[Edge]
    origin: Origin | None = None

    def __post_init__(self) -> None:
        sizes = [len(vertex.seconds) for vertex in self.vertices]
        sizes_of_kinds: dict[Hashable, int] = {}
        for index, (vertex, size) in enumerate(zip(self.vertices, sizes, strict=True)):
            _check_costs(f"vertex {index}", vertex, (size,))
            if vertex.kind is not None and sizes_of_kinds.setdefault(vertex.kind, size) != size:
                raise ValueError(
                    f"vertex {index} has {size} choices, but others of kind {vertex.kind!r} "
                    f"have {sizes_of_kinds[vertex.kind]}"
                )
        for edge in self.edges:
            name = f"edge {edge.source} -> {edge.target}"
            if not 0 <= edge.source < edge.target < len(sizes):
                raise ValueError(f"{name} needs 0 <= source < target < {len(sizes)}")
            _check_costs(name, edge, (sizes[edge.source], sizes[edge.target]))

    @property
    def original(self) -> CostGraph:
        """The graph whose choices `expand` returns."""
        return self if self.origin is None else self.origin.graph.original

    def seconds(self, choices: Sequence[int]) -> float:
        """The time of a plan, infinite if it is forbidden."""
        return float(sum(float(owner.seconds[index]) for owner, index in self._taken(choices)))

    def peak_bytes(self, choices: Sequence[int]) -> int:
        """The most memory that a plan holds at any time step."""
        changes: defaultdict[int, int] = defaultdict(int)
        for owner, index in self._taken(choices):
            for holding in owner.holdings:
                if holding.start < holding.stop:
                    changes[holding.start] += int(holding.nbytes[index])
                    changes[holding.stop] -= int(holding.nbytes[index])
        return max(accumulate(changes[step] for step in sorted(changes)), default=0)

    def simplify_graph(self) -> CostGraph:
        """A smaller graph, each of whose plans costs exactly what its expansion costs in this one."""
        found = simplify(self.vertices, self.edges)
        return self if found is None else CostGraph(*found[:2], Origin(self, found[2]))

    def expand(self, choices: Sequence[int]) -> list[int]:
        """The choices of the original graph that a plan of this one stands for."""
        if self.origin is None:
            return [int(choice) for choice in choices]
        return self.origin.graph.expand(self.origin.expand(choices))

    def _taken(self, choices: Sequence[int]) -> Iterator[tuple[Vertex | Edge, tuple[int, ...]]]:
        if len(choices) != len(self.vertices):
            raise ValueError(f"a plan needs {len(self.vertices)} choices, one a vertex; got {len(choices)}")
        for index, (vertex, choice) in enumerate(zip(self.vertices, choices, strict=True)):
            if not 0 <= choice < len(vertex.seconds):
                raise ValueError(f"vertex {index} has {len(vertex.seconds)} choices; got choice {choice}")
            yield vertex, (choice,)
        for edge in self.edges:
            yield edge, (choices[edge.source], choices[edge.target])


def _check_costs(name: str, owner: Vertex | Edge, shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError(f"{name} has no choices")
    for array in (owner.seconds, *(holding.nbytes for holding in owner.holdings)):
        if array.shape != shape:
            raise ValueError(f"{name} needs arrays of shape {shape}; got {array.shape}")
        if not array.min() >= 0:
            raise ValueError(f"{name} has a cost that is negative or NaN")
