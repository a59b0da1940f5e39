"""Turns strategies and lifetimes into the numbers that the solver sees."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import TensorMetadata
from snugfit_autoparallel._solver.cost_graph import CostGraph
from snugfit_autoparallel._solver.parts import Edge, Holding, Vertex
from snugfit_autoparallel._spec import ShardingSpec, result_spec
from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager
from snugfit_autoparallel._strategies.flow import maker, operands
from snugfit_autoparallel._strategies.liveness import GraphAnalyser
from snugfit_autoparallel._strategies.strategies import Strategies, first_ranks_copy, local_bytes

# Below this many nodes the solver needs no help, and repeated blocks may differ.
_TIED_FROM = 300
# A weight under this share of all weights is not worth a choice of its own.
_SMALL_WEIGHT = 1e-4
_MEMORY_OVER_TIME = 1e3
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+\.")


class Pricing:
    def __init__(
        self,
        strategies: Strategies,
        state_factors: Mapping[str, float],
        stored_bytes: Mapping[str, int] | None = None,
        gathers: bool = True,
    ) -> None:
        """For each parameter: its optimizer state as a multiple of itself, and the bytes of its shard if that
        is not kept as the strategies have it."""
        self._stored_bytes, self._gathers = stored_bytes or {}, gathers
        self.strategies, self._factors, self._flow = strategies, state_factors, strategies._flow
        self.manager = ShapeConsistencyManager(strategies.mesh)
        self.lives = GraphAnalyser(strategies).liveness_analysis()
        self._turn = len(self._flow.nodes)
        self._weight_bytes = sum(self._flow.value(node).nbytes for node in self._flow.parameters)
        self._matrices: dict[Hashable, Any] = {}
        self._kinds = self._find_kinds() if self._turn >= _TIED_FROM else {}

    def cost_graph(self, kept_share: float, seconds_a_byte: float = 0.0) -> CostGraph:
        """`kept_share` of what autograd saves is kept. The rest is left to recomputation, of which there is
        `seconds_a_byte` more for what the weights and their optimizer state take."""
        vertices = [self._vertex(node, kept_share, seconds_a_byte) for node in self._flow.nodes]
        edges = [
            self._edge(source, node, at, kept_share)
            for node in self._flow.nodes
            for at, source in enumerate(operands(node))
        ]
        return CostGraph(vertices, edges)

    def lean_graph(self) -> CostGraph:
        """Its fastest plan is likely to be the smallest once it is chunked, when only a few tensors are whole
        at a time. So each tensor is charged by the square of its size, and time only breaks ties."""
        graph = self.cost_graph(0.0)
        owners: list[Any] = [*graph.vertices, *graph.edges]
        squares = [
            sum((each.nbytes.astype(float) ** 2 for each in x.holdings), 0 * np.isfinite(x.seconds))
            for x in owners
        ]
        price = (
            _MEMORY_OVER_TIME * sum(x.seconds.min() for x in owners) / max(sum(x.min() for x in squares), 1)
        )
        priced = [
            replace(x, seconds=x.seconds + price * each, holdings=[])
            for x, each in zip(owners, squares, strict=True)
        ]
        return CostGraph(priced[: len(graph.vertices)], priced[len(graph.vertices) :])

    def _find_kinds(self) -> dict[fx.Node, Hashable]:
        kinds: dict[fx.Node, Hashable] = {}
        seen: Counter[Hashable] = Counter()
        for node in self._flow.nodes:
            path = self._flow.parameters.get(node) or NodeInfo(node).module
            names = tuple(each.name for each in self.strategies.vectors[node])
            what = self._flow.facts.nodes[node].call or tuple(self._flow.outputs(node))
            seen[path, what] += 1
            # The number of a leaf, as in a Sequential of linears, tells layers apart rather than blocks.
            is_leaf = node.op == "placeholder" or any(n in self._flow.parameters for n in operands(node))
            head = path.rpartition(".")[0] if node.op == "placeholder" else path
            general = _BLOCK_NUMBER.sub("*.", head if is_leaf else f"{head}.") + path[len(head) :]
            kinds[node] = (general, what, names, seen[path, what]) if "*" in general else None
        return kinds

    def _vertex(self, node: fx.Node, kept_share: float, seconds_a_byte: float) -> Vertex:
        flow, vector, life = self._flow, self.strategies.vectors[node], self.lives[node]
        known, end = flow.facts.nodes[node], 2 * self._turn + 1
        seconds = np.array([s.forward_seconds + s.backward_seconds + s.communication_seconds for s in vector])
        sizes, shares = np.array([s.output_bytes for s in vector]), np.array([s.share for s in vector])
        backward, first_gradient = end - 1 - life.born, end - 1 - life.last_read
        if node.op == "placeholder":
            name = flow.parameters.get(node, "")
            factor, sizes = 1 + self._factors.get(name, 0), sizes * 0 + self._stored_bytes.get(name, sizes)
            holdings = [_held(sizes * factor, 0, end), _held(sizes * flow.learns(node), first_gradient, end)]
            seconds = seconds + seconds_a_byte * (sizes - sizes.min()) * factor
            is_trivial = known.value.nbytes < _SMALL_WEIGHT * self._weight_bytes
        else:
            temporary, own = shares * flow.costs[node].temporary_bytes, sizes * (not life.is_view)
            holdings = [
                _held(own, life.born, life.last_read + 1),
                _held(own * kept_share, life.last_read + 1, life.dies + 1),
                _held(temporary, life.born, life.born + 1),
                _held(shares * life.saved.other_bytes * kept_share, life.born, backward + 1),
                _held(own * flow.learns(node), first_gradient, backward + 1),
                _held(temporary * flow.learns(node), backward, backward + 1),
            ]
            is_trivial = life.is_view or torch.Tag.pointwise in getattr(node.target, "tags", ())
        for result in (each for each in flow.results if maker(each) is node):
            ends = [result_spec(each.output, self._gathers) for each in vector]
            gather, copy, _ = self._matrix(
                flow.value(result), node, ends, ends if flow.learns(result) else None
            )
            seconds = seconds + gather.diagonal()
            if result in flow.handed_over:
                mesh = self.strategies.mesh
                seconds = seconds + [first_ranks_copy(flow.value(result), s, mesh).seconds for s in vector]
            holdings.append(_held(copy.diagonal(), self._turn, end))
        if kept_share < 1:  # Such a plan is to be fitted.
            seconds = np.where([any(cut.leaves_one_idle for cut in s.cuts) for s in vector], np.inf, seconds)
        return Vertex(seconds, _real(holdings), self._kinds.get(node), is_trivial)

    def _edge(self, source: fx.Node, node: fx.Node, at: int, kept_share: float) -> Edge:
        flow, vector, life = self._flow, self.strategies.vectors[node], self.lives[node]
        learns = flow.learns(source) and flow.learns(node)
        gradients = [each.input_gradients[at] for each in vector] if learns else None
        if not isinstance(flow.value(source), TensorMetadata):
            return Edge(self.lives[maker(source)].born, life.born, np.zeros((1, 1)), [])
        seconds, copy, gradient = self._matrix(
            flow.value(source), maker(source), [each.inputs[at] for each in vector], gradients
        )
        backward = 2 * self._turn - life.born
        until = backward if at in life.saved.inputs else life.dies if life.is_view else life.born
        holdings = [_held(copy, life.born, life.born + 1), _held(copy * kept_share, life.born + 1, until + 1)]
        holdings.append(_held(gradient, backward, backward + 1))
        return Edge(self.lives[maker(source)].born, life.born, seconds, _real(holdings))

    def _matrix(
        self,
        value: TensorMetadata,
        source: fx.Node,
        wanted: Sequence[ShardingSpec],
        gradients: Sequence[ShardingSpec] | None,
    ) -> Any:
        """For each pair of strategies: the seconds, and the bytes of the moved input and of its gradient."""
        given = tuple(each.output for each in self.strategies.vectors[source])
        key = value.shape, value.dtype, given, tuple(wanted), gradients and tuple(gradients)
        if key not in self._matrices:
            found = self._matrices[key] = np.zeros((3, len(given), len(wanted)))
            found[:2] = self._moves(value, given, wanted)
            found[1] *= self._sizes(value, wanted)
            if gradients is not None:
                seconds, travels = self._moves(value, gradients, [each.summed() for each in given])
                found[0] += seconds.T
                found[2] = travels.T * self._sizes(value, gradients)
        return self._matrices[key]

    def _sizes(self, value: TensorMetadata, specs: Sequence[ShardingSpec]) -> Any:
        return np.array([local_bytes(value, each, self.strategies.mesh) for each in specs])

    def _moves(
        self, value: TensorMetadata, sources: Sequence[ShardingSpec], targets: Sequence[ShardingSpec]
    ) -> Any:
        """For each pair: the seconds, and whether any data travels."""
        rows, columns = (
            {spec: at for at, spec in enumerate(dict.fromkeys(each))} for each in (sources, targets)
        )
        size = value.shape, value.dtype.itemsize
        routes = [[self.manager.route(*size, source, target) for target in columns] for source in rows]
        seconds = np.array([[route.seconds for route in row] for row in routes])
        travels = np.array([[route.communicates for route in row] for row in routes])
        pairs = np.ix_([rows[each] for each in sources], [columns[each] for each in targets])
        return seconds[pairs], travels[pairs]


def _held(sizes: Any, start: int, stop: int) -> Holding:
    return Holding(np.ceil(sizes).astype(np.int64), start, stop)


def _real(holdings: Sequence[Holding]) -> list[Holding]:
    return [each for each in holdings if each.start < each.stop and each.nbytes.any()]
