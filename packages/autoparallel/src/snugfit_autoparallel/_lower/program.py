"""One rank's share of a call: local operators, joined by differentiable collectives.

Autograd runs nodes in the reverse of the order that made them, so all ranks meet in the backward pass too.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.graphs import place_of
from snugfit.internal.operators import instances, named_arguments, positional, substitute
from snugfit.internal.sizes import from_torch, to_torch
from snugfit.plugin import OpCall, Part, TensorMetadata
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.attention import ring_attention
from snugfit_autoparallel._lower.norms import Spread, SpreadNorm
from snugfit_autoparallel._lower.routes import follow, redistribute
from snugfit_autoparallel._lower.seeds import reseed
from snugfit_autoparallel._lower.windows import own_rows, slab_of
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, Placement, ShardingSpec, Split, result_spec
from snugfit_autoparallel._strategies.axes import (
    SIZE_ARGUMENTS,
    by_ring,
    divides_a_norm,
    is_batch_norm_in_training,
)
from snugfit_autoparallel._strategies.consistency import Route, ShapeConsistencyManager
from snugfit_autoparallel._strategies.cuts import Cut
from snugfit_autoparallel._strategies.flow import DataFlow, draws, maker, operands
from snugfit_autoparallel._strategies.strategies import ShardingStrategy, first_ranks_copy
from snugfit_autoparallel._strategies.windows import place_among

Move = tuple[Route, Route | None]
"""Of a value, and of its gradient."""

# A weight that is read again after more calls than this is gathered again, as a tied embedding is.
_SOON = 16


class Fetch(NamedTuple):
    """For a weight whose shard is not kept as the program reads it."""

    stored: TensorMetadata
    read: Callable[[Tensor], Tensor]


class RankProgram(Sealed):
    """Calling it with this rank's inputs and a seed gives its results, each laid out as `result_specs`
    says."""

    def __init__(
        self,
        flow: DataFlow,
        chosen: Mapping[fx.Node, ShardingStrategy],
        manager: ShapeConsistencyManager,
        rank: Rank,
        gathers: bool = True,
        fetches: Mapping[str, Fetch] | None = None,
    ) -> None:
        self.flow, self.chosen, self._manager, self.rank = flow, chosen, manager, rank
        self.whole = ShardingSpec.replicated(len(rank.mesh_shape))
        self.result_specs = [result_spec(chosen[maker(n)].output, gathers) for n in flow.results]
        for node in flow.epilogue_graph.nodes:  # What is written back, or viewed again, is whole.
            is_result = node.target is operator.getitem and node.args[0].name == "results"
            if is_result and any(user.op != "output" for user in node.users):
                self.result_specs[node.args[1]] = self.whole
        self.moves: dict[fx.Node, list[Move]] = {}
        for node, strategy in chosen.items():
            specs = zip(operands(node), strategy.inputs, strategy.input_gradients, strict=True)
            self.moves[node] = [self._move(*each, flow.learns(node)) for each in specs]
        results = zip(flow.results, self.result_specs, strict=True)
        self.moves[flow.graph.output_node()] = [self._handing_over(*each) for each in results]
        self._last_reader = {source: node for node in flow.graph.nodes for source in node.all_input_nodes}
        self._fetches = {
            node: fetches[name] for node, name in flow.parameters.items() if fetches and name in fetches
        }

    def _move(self, source: fx.Node, spec: ShardingSpec, gradient: ShardingSpec, learns: bool) -> Move:
        value, have = self.flow.value(source), self.chosen[maker(source)].output
        if not isinstance(value, TensorMetadata):  # Only what runs whole makes or reads such a value.
            return Route((), (), 0.0), None
        size = value.shape, value.dtype.itemsize
        back = (
            self._manager.route(*size, gradient, have.summed())
            if learns and self.flow.learns(source)
            else None
        )
        return self._manager.route(*size, have, spec), back

    def _handing_over(self, result: fx.Node, spec: ShardingSpec) -> Move:
        ahead, back = self._move(result, spec, spec, True)
        if result not in self.flow.handed_over:
            return ahead, back
        first = first_ranks_copy(self.flow.value(result), self.chosen[maker(result)], self._manager.mesh)
        return Route(ahead.shape, (*first.steps, *ahead.steps), first.seconds + ahead.seconds), back

    def local(self, value: TensorMetadata, spec: ShardingSpec) -> tuple[int, ...]:
        return tuple(spec.local_shape(value.shape, self.rank.mesh_shape, self.rank.coordinate))

    def stored(self, node: fx.Node) -> TensorMetadata:
        """What this rank holds of an input."""
        if node in self._fetches:
            return self._fetches[node].stored
        return (value := self.flow.value(node))._replace(shape=self.local(value, self.chosen[node].output))

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values: dict[fx.Node, Any] = dict(zip(self.flow.inputs, inputs, strict=False))
        moved, seed = dict[fx.Node, dict[Move, Tensor]](), inputs[len(values)]
        read_at: dict[fx.Node, int] = {}

        def fetched(node: fx.Node, at: int) -> list[Tensor]:
            found = []
            for source, move in zip(operands(node), self.moves[node], strict=True):
                if source in self.flow.parameters and at - read_at.get(source, at) > _SOON:
                    del moved[source]
                if move not in (known := moved.setdefault(source, {})):
                    own = (
                        self._fetches[source].read(values[source])
                        if source in self._fetches
                        else values[source]
                    )
                    known[move] = redistribute(own, *move, self.rank) if isinstance(own, Tensor) else own
                found.append(known[move])
                read_at[source] = at
            return found

        for at, node in enumerate(self.flow.graph.nodes):
            if node.op == "output":
                return tuple(fetched(node, at))
            if node.target is operator.getitem:
                values[node] = values[node.all_input_nodes[0]][node.args[1]]
            elif node.op != "placeholder":
                tensors = fetched(node, at)
                seed = self._reseeded(node, seed) if draws(node) else seed
                values[node] = self._run(node, tensors)
                del tensors
            for source in (each for each in node.all_input_nodes if self._last_reader[each] is node):
                del values[source]
                moved.pop(source, None)
        raise AssertionError("a graph ends in its output")

    def _run(self, node: fx.Node, tensors: list[Tensor]) -> Any:
        strategy, call = self.chosen[node], self.flow.facts.nodes[node].call
        slabs = [(cut, cut.slabs) for cut in strategy.cuts if cut.slabs]
        for cut, own in slabs:
            tensors[0] = slab_of(tensors[0], cut.axis.inputs[0].dim, own, cut.over, self.rank)  # type: ignore[union-attr]
        supply = iter(tensors)
        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, lambda _: next(supply))
        if not strategy.cuts or call is None:
            return self.flow.call_plainly(node, *to_torch((args, kwargs)))
        outputs = [each._replace(shape=self.local(each, strategy.output)) for each in self.flow.outputs(node)]
        result = self._piece(call, named_arguments(call.op, args, kwargs), strategy, outputs)
        for cut, own in slabs:
            result = own_rows(result, cut.axis.output.dim, own.kept[self._place(cut)])  # type: ignore[union-attr]
        found = from_torch([tuple(each.shape) for each in instances(result, Tensor)])
        if found != [each.shape for each in outputs]:
            raise SnugfitError(
                f"The axis rule of {call.op} {place_of(node)} gave {found} for {strategy.name}."
            )
        return result

    def _piece(
        self,
        call: OpCall,
        named: dict[str, Any],
        strategy: ShardingStrategy,
        outputs: Sequence[TensorMetadata],
    ) -> Any:
        op, parts = call.op, [self._part(cut) for cut in strategy.cuts]
        cut, part = max(
            zip(strategy.cuts, parts, strict=True), key=lambda each: each[0].axis.apply is not None
        )
        reduction = cut.axis.reduction
        if any(divides_a_norm(call, each.axis) for each in strategy.cuts):
            return self._norm(call, named, strategy)
        if cut.axis.apply is by_ring:
            return ring_attention(named, self.rank, cut.over[0], (cut.axis.size, call["key"].shape[2]))
        if any(each.start >= each.stop for each in parts):
            blanks = (
                [outputs[0]._replace(dtype=v.dtype) for v, _ in reduction.state] if reduction else outputs
            )
            tensors = instances(list(named.values()), Tensor)
            result = _Nothing.apply(
                to_torch([(each.shape, each.dtype, each.device) for each in blanks]), *tensors
            )
            result = result if reduction or len(result) > 1 else result[0]
        elif op in SIZE_ARGUMENTS or cut.axis.apply is None:
            sizes = {SIZE_ARGUMENTS[op]: list(outputs[0].shape)} if op in SIZE_ARGUMENTS else {}
            args, kwargs = positional(op, named | sizes)
            result = _emit(op, *args, **kwargs)
        else:
            result = cut.axis.apply(_emit, named, part)
        if reduction is None:
            return result
        pieces = zip(result, reduction.state, strict=True)
        return reduction.finish(_emit, [self._added(each.to(v.dtype), cut) for each, (v, _) in pieces])

    def _place(self, cut: Cut) -> int:
        return place_among(cut.over, self.rank.mesh_shape, self.rank.coordinate)

    def _part(self, cut: Cut) -> Part:
        if cut.slabs is not None:
            return cut.slabs.steps[self._place(cut)]
        spec = self._over(cut.over, Split(0))
        return Part(*spec._spans((cut.axis.size,), self.rank.mesh_shape, self.rank.coordinate)[0])

    def _over(self, axes: Sequence[int], placement: Placement) -> ShardingSpec:
        count = len(self.rank.mesh_shape)
        return ShardingSpec(tuple(placement if on in axes else REPLICATED for on in range(count)))

    def _added(self, piece: Tensor, cut: Cut) -> Tensor:
        """For the totals of a reduction."""
        size = from_torch(tuple(piece.shape)), piece.dtype.itemsize
        forward = self._manager.route(*size, self._over(cut.over, PARTIAL), self.whole)
        return redistribute(piece, forward, self._manager.route(*size, self.whole, self.whole), self.rank)

    def _norm(self, call: OpCall, named: dict[str, Any], strategy: ShardingStrategy) -> Tensor:
        shape, spec, source = call.inputs[0].shape, strategy.output, named["input"]
        is_batch = is_batch_norm_in_training(call)
        dims = [*[0] * is_batch, *range(2, len(shape))]
        axes = [on for on, each in enumerate(spec.placements) if isinstance(each, Split) and each.dim in dims]
        places = product(*(range(n) if on in axes else [0] for on, n in enumerate(self.rank.mesh_shape)))
        pieces = (spec.local_shape(shape, self.rank.mesh_shape, each) for each in places)
        counts = [math.prod(piece[dim] for dim in dims) for piece in pieces]
        groups = None if is_batch else source.shape[1] * named.get("num_groups", shape[1]) // shape[1]
        spread = Spread(self.rank, tuple(axes), tuple(counts), groups, named["eps"])
        found: tuple[Tensor, ...] = SpreadNorm.apply(source, named["weight"], named["bias"], spread)
        result, variance, mean = found
        if named.get("running_mean") is not None:
            moments: Any = mean, variance * to_torch(sum(counts) / (sum(counts) - 1))
            if channels := [on for on, each in enumerate(spec.placements) if each == Split(1)]:
                by_channel = self._over(channels, Split(1))
                route = self._manager.route((2, shape[1]), mean.itemsize, by_channel, self.whole)
                moments = follow(torch.stack(moments), route, self.rank)
            for name, moment in zip(("running_mean", "running_var"), moments, strict=True):
                # Torch's own kernel saves these, and its update does not count as a write.
                named[name].data.lerp_(moment.to(named[name].dtype), named["momentum"])
        return result

    def _reseeded(self, node: fx.Node, seed: Tensor) -> Tensor:
        """Shards draw differently, and replicas alike."""
        device, piece = (
            self.flow.outputs(node)[0].device,
            [self._part(cut).start for cut in self.chosen[node].cuts],
        )
        following: Tensor = reseed(seed, to_torch(piece), device.index if device.type == "cuda" else -1)
        return following


def _emit(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*to_torch(args), **to_torch(kwargs))


class _Nothing(torch.autograd.Function):
    """The results of an empty piece, which kernels may refuse. Its inputs still get gradients."""

    @staticmethod
    def forward(ctx: Any, blanks: Sequence[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.blanks = [(each.shape, each.dtype, each.device) for each in inputs]
        return tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in blanks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.blanks, ctx.needs_input_grad[1:], strict=True)
        return None, *(torch.zeros(s, dtype=t, device=d) if flag else None for (s, t, d), flag in wanted)
