"""The cheapest way from one sharding of a tensor to another.

A shortest path. The nodes are shardings; an edge changes the placement on one mesh axis, and weighs the
seconds of its collective. Later axes cut the pieces that earlier ones leave, so an edge may join or cut a
dimension only if no later axis splits it.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from snugfit.internal.calls import Sealed
from snugfit.internal.sizes import followed, in_numbers, only_numbers
from snugfit_autoparallel._mesh import Mesh, collective_seconds
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, Placement, ShardingSpec, Split

# Added to each edge, far below any latency, so that of two equally fast routes the shorter wins.
_TIE_BREAK_SECONDS = 1e-13

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """One collective, or a local "slice". `nbytes` is as in `Mesh.seconds`, on rank 0, with padding."""

    kind: str
    axis: int
    before: ShardingSpec
    after: ShardingSpec
    nbytes: int


@dataclass(frozen=True)
class Route(Sealed):
    """The steps between two shardings of a tensor whose whole shape is `shape`."""

    shape: tuple[int, ...]
    steps: tuple[Move, ...]
    seconds: float

    @property
    def communicates(self) -> bool:
        return any(step.kind != "slice" for step in self.steps)


class ShapeConsistencyManager:
    """Finds, and remembers, the cheapest collectives that turn one sharding of a tensor into another.

    All placements on a mesh axis of size 1 are the same thing: no step is spent on such an axis, and the
    steps show it as replicated.

    >>> manager = ShapeConsistencyManager(Mesh((4,)))
    >>> route = manager.route((8, 8), 4, ShardingSpec.parse("S0"), ShardingSpec.parse("S1"))
    >>> [(step.kind, step.nbytes) for step in route.steps]
    [('all_to_all', 256)]
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._graphs: dict[tuple[_Shape, int, frozenset[Split]], _Graph] = {}
        self._routes: dict[tuple[_Shape, int, ShardingSpec, ShardingSpec], Route] = {}

    def route(self, shape: Sequence[int], itemsize: int, source: ShardingSpec, target: ShardingSpec) -> Route:
        """The cheapest route. `target` may be partial only on axes where `source` is."""
        if followed():
            with only_numbers():
                return replace(
                    self.route(in_numbers(tuple(shape)), itemsize, source, target), shape=tuple(shape)
                )
        key = (tuple(shape), itemsize, source, target)
        route = self._routes.get(key)
        if route is None:
            route = self._routes[key] = self._find(*key)
        return route

    def _find(self, shape: _Shape, itemsize: int, source: ShardingSpec, target: ShardingSpec) -> Route:
        for spec in (source, target):
            if len(spec.placements) != len(self.mesh.shape) or any(
                isinstance(each, Split) and each.dim >= len(shape) for each in spec.placements
            ):
                raise ValueError(
                    f"The sharding {spec} does not suit a tensor of shape {shape} on the mesh "
                    f"{self.mesh.shape}: it needs one placement an axis, and may split only dimensions "
                    "that exist."
                )
        for old, new in zip(source.placements, target.placements, strict=True):
            if new is PARTIAL and old is not PARTIAL:
                raise ValueError(f"No route leads from {source} to {target}: no step makes a partial sum.")
        source, target = self._simplified(source), self._simplified(target)
        if source == target:
            return Route(shape, (), 0.0)
        blocked = frozenset(
            each
            for each in source.placements + target.placements
            if isinstance(each, Split) and each.unit > 1
        )
        key = (shape, itemsize, blocked)
        if key not in self._graphs:
            self._graphs[key] = _Graph(self.mesh, *key)
        edges = self._graphs[key].path(source, target)
        steps = tuple(edge.step for edge in edges)
        return Route(shape, steps, sum(edge.seconds for edge in edges))

    def _simplified(self, spec: ShardingSpec) -> ShardingSpec:
        if 1 not in self.mesh.shape:
            return spec
        pairs = zip(spec.placements, self.mesh.shape, strict=True)
        return ShardingSpec(tuple(REPLICATED if n == 1 else each for each, n in pairs))


def padded_shape(before: _Shape, after: _Shape, old: Placement, new: Placement, pieces: int) -> _Shape:
    """What a rank pads its local shape `before` to, so that all pieces in a collective are equal."""
    padded = list(before)
    if isinstance(old, Split):
        padded[old.dim] = old.piece_length(after[old.dim], pieces)
    if isinstance(new, Split):
        padded[new.dim] = new.piece_length(before[new.dim], pieces) * pieces
    return tuple(padded)


@dataclass(frozen=True, slots=True)
class _Edge:
    start: int
    end: int
    step: Move
    seconds: float


class _Graph:
    """The shardings of one tensor, numbered as they are met, and one search from each source."""

    def __init__(self, mesh: Mesh, shape: _Shape, itemsize: int, blocked: frozenset[Split]) -> None:
        self._mesh, self._shape, self._itemsize = mesh, shape, itemsize
        self._splits = [*map(Split, range(len(shape))), *sorted(blocked, key=str)]
        self._numbers: dict[tuple[Placement, ...], int] = {}
        self._nodes: list[tuple[ShardingSpec, _Shape]] = []
        self._edges: dict[int, list[_Edge]] = {}
        self._searches: dict[int, dict[int, _Edge]] = {}

    def path(self, source: ShardingSpec, target: ShardingSpec) -> list[_Edge]:
        start, node = self._number(source.placements), self._number(target.placements)
        if start not in self._searches:
            self._searches[start] = self._search(start)
        edges = []
        while node != start:
            edges.append(self._searches[start][node])
            node = edges[-1].start
        return edges[::-1]

    def _number(self, placements: tuple[Placement, ...]) -> int:
        number = self._numbers.setdefault(placements, len(self._nodes))
        if number == len(self._nodes):
            spec = ShardingSpec(placements)
            self._nodes.append((spec, spec.local_shape(self._shape, self._mesh.shape)))
        return number

    def _search(self, start: int) -> dict[int, _Edge]:
        """Dijkstra. Returns the last edge of the best path to each node."""
        best, arrivals, queue = {start: 0.0}, {}, [(0.0, 0, start)]
        pushed = 0
        while queue:
            seconds, _, node = heapq.heappop(queue)
            if seconds > best[node]:
                continue
            if node not in self._edges:
                self._edges[node] = list(self._edges_from(node))
            for edge in self._edges[node]:
                total = seconds + edge.seconds + _TIE_BREAK_SECONDS
                if total < best.get(edge.end, math.inf):
                    best[edge.end], arrivals[edge.end] = total, edge
                    # Node numbers depend on earlier questions. Ties must not, or ranks could disagree.
                    pushed += 1
                    heapq.heappush(queue, (total, pushed, edge.end))
        return arrivals

    def _edges_from(self, node: int) -> Iterator[_Edge]:
        spec, before = self._nodes[node]
        for axis, pieces in enumerate(self._mesh.shape):
            if pieces == 1:
                continue
            for kind, new in self._moves(spec.placements, axis):
                end = self._number((*spec.placements[:axis], new, *spec.placements[axis + 1 :]))
                end_spec, after = self._nodes[end]
                old = spec.placements[axis]
                nbytes, seconds = 0, 0.0
                if kind != "slice":
                    padded = padded_shape(before, after, old, new, pieces)
                    nbytes = math.prod(padded) * self._itemsize * (pieces if isinstance(old, Split) else 1)
                    seconds = collective_seconds(self._mesh, kind, axis, nbytes)
                step = Move(kind, axis, spec, end_spec, nbytes)
                yield _Edge(node, end, step, seconds)

    def _moves(self, placements: tuple[Placement, ...], axis: int) -> Iterator[tuple[str, Placement]]:
        old = placements[axis]
        cut_later = {each.dim for each in placements[axis + 1 :] if isinstance(each, Split)}
        if isinstance(old, Split):
            if old.dim in cut_later:
                return
            yield "all_gather", REPLICATED
            kind, barred = "all_to_all", cut_later | {old.dim}
        elif old is PARTIAL:
            yield "all_reduce", REPLICATED
            kind, barred = "reduce_scatter", cut_later
        else:
            kind, barred = "slice", cut_later
        units = {each.dim: each.unit for each in placements[:axis] if isinstance(each, Split)}
        for split in self._splits:
            if split.dim not in barred and units.get(split.dim, split.unit) == split.unit:
                yield kind, split
