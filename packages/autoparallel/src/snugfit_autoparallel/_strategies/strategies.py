"""The ways in which each node can run on a mesh."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import Axis, OpCall, TensorMetadata
from snugfit_autoparallel._mesh import Mesh, collective_seconds
from snugfit_autoparallel._spec import REPLICATED, Placement, ShardingSpec, Split
from snugfit_autoparallel._strategies.axes import SIZE_ARGUMENTS, axes_of, by_ring, divides_a_norm
from snugfit_autoparallel._strategies.consistency import Move, Route
from snugfit_autoparallel._strategies.cuts import Cut, cut_of, specs_of
from snugfit_autoparallel._strategies.flow import DataFlow, operands, title_of

_LAUNCH_SECONDS = 4e-6
# A product has two gradients, each as dear as itself. Other operators move about half as much again.
_BACKWARD_OF_PRODUCTS, _BACKWARD_OF_OTHERS = 2.0, 1.5


@dataclass(frozen=True)
class ShardingStrategy:
    """One way to run a node. Its figures are those of the first rank, whose shards are the largest."""

    name: str
    output: ShardingSpec
    inputs: tuple[ShardingSpec, ...] = ()
    input_gradients: tuple[ShardingSpec, ...] = ()
    """An input that every piece reads whole gets a partial gradient."""
    cuts: tuple[Cut, ...] = ()
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    communication_seconds: float = 0.0
    """Inside the operator, in both passes. Moving its inputs is priced on the edges."""
    output_bytes: int = 0
    share: float = 1.0
    """Of the work and the temporaries."""


StrategiesVector = tuple[ShardingStrategy, ...]


class Strategies:
    """`vectors` maps each node of the flow, in order, to its `StrategiesVector`."""

    def __init__(self, flow: DataFlow, mesh: Mesh, pinned: Mapping[str, ShardingSpec]) -> None:
        self._flow, self.mesh, self._pinned = flow, mesh, pinned
        self._without_rule: set[str] = set()
        """The operators that stay replicated for want of an axis rule."""
        self._whole = ShardingSpec.replicated(len(mesh.shape))
        self._made: dict[Hashable, StrategiesVector] = {}
        self.vectors = {node: self._vector(node) for node in flow.nodes}

    def _by_names(self, names: Sequence[str]) -> dict[fx.Node, ShardingStrategy] | None:
        """None unless each node has the strategy that is named for it."""
        pairs = zip(self.vectors.items(), names, strict=False)
        chosen = {node: each for (node, vector), name in pairs for each in vector if each.name == name}
        return chosen if len(chosen) == len(self.vectors) == len(names) else None

    def _vector(self, node: fx.Node) -> StrategiesVector:
        flow, call = self._flow, self._flow.facts.nodes[node].call
        if node.op == "placeholder":
            value, specs = flow.value(node), self._storages(node)
            return tuple(ShardingStrategy(str(s), s, output_bytes=self._bytes([value], s)) for s in specs)
        if call is None:
            self._without_rule.add(title_of(node))
            whole, size = (self._whole,) * len(operands(node)), self._bytes(flow.outputs(node), self._whole)
            return (
                ShardingStrategy("whole", self._whole, whole, whole, (), _LAUNCH_SECONDS, output_bytes=size),
            )
        if (key := (call, tuple(map(flow.learns, operands(node))), flow.learns(node))) not in self._made:
            if (axes := axes_of(call, self.mesh.size)) is None:
                self._without_rule.add(title_of(node))
            found = (self._strategy(node, call, cuts) for cuts in self._divisions(node, call, axes or ()))
            self._made[key] = tuple({each.name: each for each in found}.values())
        return self._made[key]

    def _storages(self, node: fx.Node) -> list[ShardingSpec]:
        if (name := self._flow.parameters.get(node, "")) in self._pinned:
            return [self._pinned[name]]
        if not name or node in self._flow.kept_whole:
            return [self._flow.given.get(node, self._whole)]
        dims = [dim for dim, size in enumerate(self._flow.value(node).shape) if size > 1][:2]
        options: list[Placement] = [REPLICATED, *map(Split, dims)]
        return list(map(ShardingSpec, product(*(options if n > 1 else options[:1] for n in self.mesh.shape))))

    def _divisions(self, node: fx.Node, call: OpCall, axes: Sequence[Axis]) -> Iterator[tuple[Cut, ...]]:
        options, cut = (
            [None, *range(len(axes))],
            cache(lambda at, over: cut_of(self._flow, node, axes, at, over, self.mesh)),
        )
        for chosen in product(*(options if n > 1 else options[:1] for n in self.mesh.shape)):
            cuts: Any = tuple(
                cut(at, tuple(on for on, each in enumerate(chosen) if each == at))
                for at in dict.fromkeys(chosen)
                if at is not None
            )
            is_plain = all(cuts) and not (any(x.leaves_one_idle for x in cuts) and any(map(_exchanges, cuts)))
            if is_plain and _go_together(call, [each.axis for each in cuts]):
                yield cuts

    def _strategy(self, node: fx.Node, call: OpCall, cuts: tuple[Cut, ...]) -> ShardingStrategy:
        inputs, gradients, output = specs_of(call, cuts, self.mesh)
        share = math.prod(-(-cut.axis.size // cut.pieces(self.mesh)) / cut.axis.size for cut in cuts)
        cost, learns = self._flow.costs[node], self._flow.learns(node)
        seconds = max(cost.seconds * share, min(cost.seconds, _LAUNCH_SECONDS))
        # The last queries see all the keys.
        seconds *= 1 + (bool(call.named().get("is_causal")) and any(x.axis.apply for x in cuts))
        backward = seconds * learns * (_BACKWARD_OF_PRODUCTS if cost.flops else _BACKWARD_OF_OTHERS)
        output_bytes = self._bytes(self._flow.outputs(node), output)
        inside = self._communication(call, cuts, inputs, output_bytes, learns)
        name = f"{' '.join(map(str, inputs))} -> {output}".strip()
        return ShardingStrategy(
            name, output, inputs, gradients, cuts, seconds, backward, inside, output_bytes, share
        )

    def _communication(
        self,
        call: OpCall,
        cuts: Sequence[Cut],
        inputs: Sequence[ShardingSpec],
        output_bytes: int,
        learns: bool,
    ) -> float:
        seconds, mesh, taken = 0.0, self.mesh, partial(collective_seconds, self.mesh)
        for cut, on in [(each, axis) for each in cuts for axis in each.over]:
            if divides_a_norm(call, cut.axis):
                moments = 8 * call.inputs[0].shape[1] * mesh.shape[on]
                seconds += taken("all_gather", on, moments) * (1 + learns)
            elif cut.axis.reduction is not None:
                seconds += taken("all_reduce", on, 2 * output_bytes) * len(cut.axis.reduction.state)
            elif cut.slabs is not None and cut.slabs.reach:
                own = local_bytes(call.inputs[0], inputs[0], mesh)
                edges = 2 * cut.slabs.reach * own / cut.slabs.held[0].length * mesh.shape[on]
                copied = own + output_bytes * (not learns)
                copy = 2 * copied / hardware(self._flow.priced.device).rates.bytes_per_second
                seconds += (taken("all_gather", on, edges) + copy) * (1 + 2 * learns)
            elif cut.axis.apply is by_ring:
                # Keys and values travel again in the backward pass, as do their gradients.
                each = taken("rotate", on, local_bytes(call["key"], inputs[1], mesh) * mesh.shape[on])
                seconds += 2 * (mesh.shape[on] - 1) * each * (1 + 3 * learns)
        return seconds

    def _bytes(self, values: Sequence[TensorMetadata], spec: ShardingSpec) -> int:
        return sum(local_bytes(each, spec, self.mesh) for each in values)


def carried_over(
    chosen: Mapping[fx.Node, ShardingStrategy], flow: DataFlow, mesh: Mesh
) -> dict[fx.Node, ShardingStrategy]:
    """To the same call's `flow` with symbols, which then have the conditions that these strategies need."""
    found = {}
    for (twin, strategy), node in zip(chosen.items(), flow.nodes, strict=True):
        found[node], call = strategy, flow.facts.nodes[node].call
        is_same = node.op == twin.op and (call is None or node.target == twin.target)
        if is_same and call is not None and strategy.cuts:
            axes = axes_of(call, mesh.size) or ()
            cuts: Any = tuple(cut_of(flow, node, axes, x.place, x.over, mesh) for x in strategy.cuts)
            specs = strategy.inputs, strategy.input_gradients, strategy.output
            is_same = all(cuts) and specs_of(call, cuts, mesh) == specs
            found[node] = replace(strategy, cuts=cuts)
        if not is_same:
            raise ValueError(f"With symbols, {node.name} cannot run as {strategy.name}.")
    return found


def first_ranks_copy(value: TensorMetadata, strategy: ShardingStrategy, mesh: Mesh) -> Route:
    """For a result that ranks compute side by side. Their loops, and so their rounding, may differ."""
    spec, steps = strategy.output, list[Move]()
    for on, placement in enumerate(spec.placements):
        is_computed = bool(strategy.inputs) and not any(on in cut.over for cut in strategy.cuts)
        if is_computed and placement is REPLICATED and mesh.shape[on] > 1:
            steps.append(Move("broadcast", on, spec, spec, local_bytes(in_numbers(value), spec, mesh)))
    seconds = sum(collective_seconds(mesh, each.kind, each.axis, each.nbytes) for each in steps)
    return Route(value.shape, tuple(steps), seconds)


def local_bytes(value: TensorMetadata, spec: ShardingSpec, mesh: Mesh) -> int:
    return math.prod(spec.local_shape(value.shape, mesh.shape)) * value.dtype.itemsize


def _exchanges(cut: Cut) -> bool:
    return cut.slabs is not None or cut.axis.apply is by_ring


def _go_together(call: OpCall, axes: Sequence[Axis]) -> bool:
    """No two cut the same dimension of a tensor, and at most one changes the call."""
    for places in zip(*((*axis.inputs, axis.output) for axis in axes), strict=True):
        dims = [place.dim for place in places if place is not None]
        if len(set(dims)) < len(dims):
            return False
    return call.op in SIZE_ARGUMENTS or sum(axis.apply is not None for axis in axes) <= 1
