"""One rank's share of a call: local operators, joined by differentiable collectives.

Autograd runs nodes in the reverse of the order that made them, so all ranks meet in the backward pass too.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.effects import is_random
from snugfit.internal.graphs import place_of
from snugfit.internal.operators import instances, named_arguments, positional, substitute
from snugfit.plugin import Part, TensorMetadata
from snugfit_autoparallel._lower.batch_norm import NormLayout, synchronised_batch_norm
from snugfit_autoparallel._lower.collectives import Rank, redistribute
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, Placement, ShardingSpec, Split
from snugfit_autoparallel._strategies.axes import SIZE_ARGUMENTS, is_batch_norm_in_training
from snugfit_autoparallel._strategies.consistency import Route, ShapeConsistencyManager
from snugfit_autoparallel._strategies.flow import DataFlow, maker, operands
from snugfit_autoparallel._strategies.strategies import Cut, ShardingStrategy

Move = tuple[Route, Route | None]
"""Of a value, and of its gradient."""


class RankProgram(Sealed):
    """Calling it with this rank's inputs gives its results, each laid out as `result_specs` says."""

    def __init__(
        self,
        flow: DataFlow,
        chosen: Mapping[fx.Node, ShardingStrategy],
        manager: ShapeConsistencyManager,
        rank: Rank,
        gathers: bool = True,
    ) -> None:
        self.flow, self.chosen, self._manager, self.rank = flow, chosen, manager, rank
        self.whole = ShardingSpec.replicated(len(rank.mesh_shape))
        self.result_specs = [self.whole if gathers else _plain(chosen[maker(n)].output) for n in flow.results]
        for node in flow.epilogue.graph.nodes:  # What is written back, or viewed again, is whole.
            is_result = node.target is operator.getitem and node.args[0].name == "results"
            if is_result and any(user.op != "output" for user in node.users):
                self.result_specs[node.args[1]] = self.whole
        self.moves: dict[fx.Node, list[Move]] = {}
        for node, strategy in chosen.items():
            specs = zip(operands(node), strategy.inputs, strategy.input_gradients, strict=True)
            self.moves[node] = [self._move(*each, flow.learns(node)) for each in specs]
        results = zip(flow.results, self.result_specs, strict=True)
        self.moves[flow.graph.output_node()] = [self._move(n, spec, spec, True) for n, spec in results]
        self._last_reader = {source: node for node in flow.graph.nodes for source in node.all_input_nodes}
        self.seed: int | None = None
        """The same on all ranks. None while tracing."""

    def _move(self, source: fx.Node, spec: ShardingSpec, gradient: ShardingSpec, learns: bool) -> Move:
        value, have = self.flow.value(source), self.chosen[maker(source)].output
        size = value.shape, value.dtype.itemsize
        back = (
            self._manager.route(*size, gradient, have.summed())
            if learns and self.flow.learns(source)
            else None
        )
        return self._manager.route(*size, have, spec), back

    def local(self, value: TensorMetadata, spec: ShardingSpec) -> tuple[int, ...]:
        return tuple(spec.local_shape(value.shape, self.rank.mesh_shape, self.rank.coordinate))

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values: dict[fx.Node, Any] = dict(zip(self.flow.inputs, inputs, strict=False))
        moved: dict[fx.Node, dict[Move, Tensor]] = {}

        def fetched(node: fx.Node) -> list[Tensor]:
            found = []
            for source, move in zip(operands(node), self.moves[node], strict=True):
                if move not in (known := moved.setdefault(source, {})):
                    known[move] = redistribute(values[source], *move, self.rank)
                found.append(known[move])
            return found

        for at, node in enumerate(self.flow.graph.nodes):
            if node.op == "output":
                break
            if node.target is operator.getitem:
                values[node] = values[node.all_input_nodes[0]][node.args[1]]
            elif node.op != "placeholder":
                with self._generator(node, at):
                    values[node] = self._run(node, fetched(node))
            for source in (each for each in node.all_input_nodes if self._last_reader[each] is node):
                del values[source]
                moved.pop(source, None)
        return tuple(fetched(self.flow.graph.output_node()))

    def _run(self, node: fx.Node, tensors: Sequence[Tensor]) -> Any:
        op: Any = node.target
        strategy, supply, call = self.chosen[node], iter(tensors), self.flow.facts.nodes[node].call
        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, lambda _: next(supply))
        if not strategy.cuts:
            return op(*args, **kwargs)
        named, parts = named_arguments(op, args, kwargs), [self._part(cut) for cut in strategy.cuts]
        outputs = [each._replace(shape=self.local(each, strategy.output)) for each in self.flow.outputs(node)]
        cut, part = max(
            zip(strategy.cuts, parts, strict=True), key=lambda each: each[0].axis.apply is not None
        )
        reduction = cut.axis.reduction
        assert call is not None
        if is_batch_norm_in_training(call):
            result = self._batch_norm(named, call.inputs[0], strategy)
        elif any(each.start >= each.stop for each in parts):
            blanks = (
                [outputs[0]._replace(dtype=v.dtype) for v, _ in reduction.state] if reduction else outputs
            )
            result = _Nothing.apply([(each.shape, each.dtype, each.device) for each in blanks], *tensors)
            result = result if reduction or len(result) > 1 else result[0]
        elif op in SIZE_ARGUMENTS or cut.axis.apply is None:
            sizes = {SIZE_ARGUMENTS[op]: list(outputs[0].shape)} if op in SIZE_ARGUMENTS else {}
            args, kwargs = positional(op, named | sizes)
            result = op(*args, **kwargs)
        else:
            result = cut.axis.apply(_emit, named, part)
        if reduction is not None:
            pieces = zip(result, reduction.state, strict=True)
            result = reduction.finish(_emit, [self._added(each.to(v.dtype), cut) for each, (v, _) in pieces])
        if (found := [each.shape for each in instances(result, Tensor)]) != [each.shape for each in outputs]:
            raise SnugfitError(f"The axis rule of {op} {place_of(node)} gave {found} for {strategy.name}.")
        return result

    def _part(self, cut: Cut) -> Part:
        spec = self._over(cut.over, Split(0))
        (own,) = spec.ranges((cut.axis.size,), self.rank.mesh_shape, self.rank.coordinate)
        return Part(own.start, own.stop)

    def _over(self, axes: Sequence[int], placement: Placement) -> ShardingSpec:
        count = len(self.rank.mesh_shape)
        return ShardingSpec(tuple(placement if on in axes else REPLICATED for on in range(count)))

    def adding(self, shape: tuple[int, ...], itemsize: int, cut: Cut) -> Route:
        """For the totals of a reduction."""
        return self._manager.route(shape, itemsize, self._over(cut.over, PARTIAL), self.whole)

    def _added(self, piece: Tensor, cut: Cut) -> Tensor:
        size = tuple(piece.shape), piece.dtype.itemsize
        forward = self.adding(*size, cut)
        return redistribute(piece, forward, self._manager.route(*size, self.whole, self.whole), self.rank)

    def _batch_norm(
        self, named: dict[str, Any], source: TensorMetadata, strategy: ShardingStrategy
    ) -> Tensor:
        rank, count = self.rank, source.numel // source.shape[1]
        own = strategy.output.ranges(source.shape, rank.mesh_shape, rank.coordinate)
        share = math.prod(map(len, (own[0], *own[2:]))) / count
        axes = [on for cut in strategy.cuts for on in cut.over]
        summed = [on for on in axes if strategy.output.placements[on] != Split(1)]
        layout = NormLayout(source.shape[1], own[1].start, share, count, named["eps"], axes, summed, rank)
        return synchronised_batch_norm(named, layout)

    @contextmanager
    def _generator(self, node: fx.Node, at: int) -> Iterator[None]:
        """Shards draw differently, and replicas alike."""
        if self.seed is None or not is_random(node.target, node.args, node.kwargs):
            yield
            return
        device = self.flow.outputs(node)[0].device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        state, piece = generator.get_state(), [self._part(cut).start for cut in self.chosen[node].cuts]
        generator.manual_seed(hash((self.seed, at, *piece)) % 2**63)
        try:
            yield
        finally:
            generator.set_state(state)


def _emit(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _plain(spec: ShardingSpec) -> ShardingSpec:
    """The nearest that a DTensor can hold."""
    return ShardingSpec(
        tuple(p if isinstance(p, Split) and p.unit == 1 else REPLICATED for p in spec.placements)
    )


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
