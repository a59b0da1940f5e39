"""Hands loop bodies, and the code between loops, to Inductor. What would break the budget stays as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo, Outcome
from snugfit.internal.operators import instances
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import Values, only_numbers, with_values
from snugfit.plugin import Cost, GraphFacts, TensorMetadata
from snugfit_autochunk._compile.dynamic import DynamicPiece, spell_out_sizes
from snugfit_autochunk._compile.grouping import can_compile, groups_of, stays_outside
from snugfit_autochunk._compile.piece import Piece, has_compiler, report_failure
from snugfit_autochunk._emit.builder import Builder, Resolve
from snugfit_autochunk._emit.loop import Loop, loops_in
from snugfit_autochunk._emit.samples import SymbolKeeper, sample_values
from snugfit_autochunk._graphs import PlanInfo, label
from snugfit_autochunk._search.program import Operation, Program, is_product

_ALIGNMENT = 16
# What generated kernels leave is mostly a few small operators, which are faster than a call of Inductor's.
_LEAST_LAUNCHES = 12


def compile_graph(graph: fx.Graph, facts: GraphFacts, budget: int) -> tuple[fx.Graph, bool]:
    """`graph` fits `budget`, and so does the result. The flag is False if that left a piece uncompiled."""
    samples = sample_values()
    if samples:
        for each in (graph, *(loop.body for _, loop in loops_in(graph))):
            spell_out_sizes(each)
    with only_numbers():
        trips = _at_each(samples, lambda: [analyse(graph, facts.device)]) if samples else [facts]
        compiler = _Compiler(graph, trips, 1, budget, (), samples)
        return compiler.run(), compiler.complete


def _at_each(samples: Sequence[Values], work: Callable[[], list[GraphFacts]]) -> list[GraphFacts]:
    found = []
    for values in samples:
        with with_values(values):
            found += work()
    return found


class _Compiler:
    """`trips` has the facts of a loop's body for each shape of piece, or those of a whole graph.

    The first `count` are held to the limit. The others are at other `samples` of the symbols.
    """

    def __init__(
        self,
        graph: fx.Graph,
        trips: Sequence[GraphFacts],
        count: int,
        limit: int,
        varying: Any,
        samples: Sequence[Values],
    ) -> None:
        self._examples, self._samples, trips = trips, samples, trips[:count]
        self._trips, self._limit, self._device = trips, limit, trips[0].device
        for node, known in trips[0].nodes.items():
            if known.writes and known.storage is not node and isinstance(node.args[0], fx.Node):
                node.replace_all_uses_with(node.args[0])
        self.complete = True
        self._has_kernels = any(PlanInfo(node).is_generated for node in graph.nodes)
        self._least_seconds = _LEAST_LAUNCHES * hardware(self._device).rates.launch_seconds
        self._program = Program(graph, trips[0])
        self._groups, self._varying = list(groups_of(self._program, varying)), varying
        self._peaks = dict(
            zip(graph.nodes, map(max, zip(*(each.timeline for each in trips), strict=True)), strict=True)
        )

    def run(self) -> fx.Graph:
        for group in self._groups:
            if isinstance(loop := group[0].node.target, Loop):
                self._compile_loop(group[0], loop)
        pieces = {at: piece for at, group in enumerate(self._groups) if (piece := self._piece(group))}
        is_split = False
        while True:
            graph, calls = self._assemble(pieces)
            over = self._over_budget(graph, calls)
            if not over:
                return graph
            self.complete = False
            pieces = {at: piece for at, piece in pieces.items() if at not in over}
            if not is_split:
                pieces, is_split = self._split(pieces, over), True

    def _split(self, pieces: dict[int, _Prepared], over: set[int]) -> dict[int, _Prepared]:
        """Inductor reorders a long piece and so holds more. The runs between its products may still fit."""
        groups, found = list[list[Operation]](), {}
        for at, group in enumerate(self._groups):
            runs = [list(run) for _, run in groupby(group, is_product)] if at in over else [group]
            for run in runs:
                if piece := pieces.get(at) if len(runs) == 1 else len(run) > 1 and self._piece(run):
                    found[len(groups)] = piece
                groups.append(run)
        self._groups = groups
        return found

    def _compile_loop(self, step: Operation, loop: Loop) -> None:
        limit = self._limit - self._peaks[step.node] + step.facts.cost.temporary_bytes

        def trips() -> list[GraphFacts]:
            return [facts for facts, _ in loop.trips(self._device)]

        own, varying = trips(), () if self._samples else _varying(loop)
        examples = [*own, *_at_each(self._samples[1:], trips)]
        for node, source in zip(loop.body.find_nodes(op="placeholder")[1:], step.node.args, strict=True):
            NodeInfo(node).is_fetched = NodeInfo(
                self._trips[0].nodes[cast(fx.Node, source)].storage
            ).is_fetched
        inner = _Compiler(loop.body, examples, len(own), limit, varying, self._samples)
        loop.body = inner.run()
        self.complete &= inner.complete
        NodeInfo(step.node).cost = loop.cost(self._device)

    def _piece(self, group: list[Operation]) -> _Prepared | None:
        if not has_compiler(self._device):
            return None
        if not can_compile(self._program, group[0], self._varying) or all(map(is_product, group)):
            return None
        if (
            self._has_kernels
            and sum(x.facts.cost.seconds for x in group if not is_product(x)) < self._least_seconds
        ):
            return None
        builder = _PieceBuilder(self._program)
        for step in group:
            builder.latest.update(builder.run(step))
        builder.steps = [step.node for step in group]
        inside = {step.node for step in group} | {node for step in group for node in step.results}
        outputs = [n for step in group for n in step.results if self._is_result(n, inside)]
        builder.graph.output(tuple(builder.latest[node] for node in outputs))
        name = label(group[-1].node, "compiled")
        aligned = [self._is_aligned(source) for source in builder.sources]
        try:
            piece, outcome = (self._dynamic if self._samples else self._static)(
                builder, name, aligned, outputs
            )
        except Exception as error:
            report_failure(error, self._device)
            return None
        written = {storage for step in group for storage in step.facts.writes}
        writes = [at for at, source in enumerate(builder.sources) if source in written]
        return _Prepared(piece, builder.sources, outputs, outcome, writes)

    def _static(
        self, builder: _PieceBuilder, name: str, aligned: list[bool], outputs: list[fx.Node]
    ) -> tuple[Piece, Callable[[Any], Outcome]]:
        piece, outcomes = Piece(builder.graph, name, aligned), {}
        for facts in self._trips:
            inputs = tuple(facts.nodes[source].value for source in builder.sources)
            variant = piece.prepare(inputs, facts)
            flops = sum(facts.nodes[node].cost.flops for node in builder.steps)
            values = tuple(facts.nodes[node].value for node in outputs)
            outcomes[inputs] = Outcome(values, Cost(flops, variant.peak_bytes, variant.seconds))
        return piece, outcomes.__getitem__

    def _dynamic(
        self, builder: _PieceBuilder, name: str, aligned: list[bool], outputs: list[fx.Node]
    ) -> tuple[Piece, Callable[[Any], Outcome]]:
        examples = [tuple(facts.nodes[each].value for each in builder.sources) for facts in self._examples]
        # A last piece of one unit is another program to Inductor, and too small to matter.
        ones = [sum(x.shape.count(1) for x in instances(each, TensorMetadata)) for each in examples]
        piece = DynamicPiece(builder.graph, name, aligned)
        piece.compile([each for each, n in zip(examples, ones, strict=True) if n == min(ones)], self._device)
        for each in examples[: len(self._trips)]:
            piece.outcome(each)  # It raises for a wrapper whose memory is not known.
        return piece, piece.outcome

    def _is_result(self, node: fx.Node, inside: set[fx.Node]) -> bool:
        def is_read_outside(each: fx.Node) -> bool:
            return any(
                is_read_outside(u) if self._program.is_derived(u) else u not in inside for u in each.users
            )

        return self._trips[0].nodes[node].storage is node and is_read_outside(node)

    def _is_aligned(self, source: fx.Node) -> bool:
        """A slice is, if each step along its dimension is. The piece checks every tensor as it runs."""
        if not stays_outside(self._program, source):
            return True
        value = self._program.value(source)
        return value.stride[source.args[1]] * value.dtype.itemsize % _ALIGNMENT == 0  # type: ignore[no-any-return]

    def _assemble(self, pieces: dict[int, _Prepared]) -> tuple[fx.Graph, dict[int, fx.Node]]:
        builder, calls = (SymbolKeeper if self._samples else Builder)(self._program), {}
        for node in self._program.graph.find_nodes(op="placeholder"):
            builder.current(node)
        for at, group in enumerate(self._groups):
            if (prepared := pieces.get(at)) is None:
                for step in group:
                    builder.latest.update(builder.run(step))
                continue
            inputs = [builder.view(source, builder.current) for source in prepared.sources]
            call = calls[at] = builder.add(
                group[-1].node, prepared.piece, inputs, {}, prepared.piece.__name__
            )
            info = PlanInfo(call)
            info.is_compiled, info.recomputed_share = True, builder.note_run(group)
            info.outcome, info.writes, info.kind = prepared.outcome, prepared.writes, prepared.piece.kind
            for index, node in enumerate(prepared.outputs):
                builder.latest[node] = builder.add(node, operator.getitem, (call, index), {}, node.name)
                NodeInfo(builder.latest[node]).tensor_meta = builder.value_of(node)
        return builder.finish(), calls

    def _over_budget(self, graph: fx.Graph, calls: dict[int, fx.Node]) -> set[int]:
        over = set()
        for trip in self._trips:
            sources = self._program.graph.find_nodes(op="placeholder")
            for node, source in zip(graph.find_nodes(op="placeholder"), sources, strict=True):
                is_tensor = isinstance(value := trip.nodes[source].value, TensorMetadata)
                NodeInfo(node).tensor_meta = (
                    NodeInfo(source).tensor_meta if is_tensor and self._samples else value
                )
            peaks = dict(zip(graph.nodes, analyse(graph, self._device).timeline, strict=True))
            over |= {at for at, call in calls.items() if peaks[call] > self._limit}
            if not over and max(peaks.values()) > self._limit:
                return set(calls)
        return over


class _PieceBuilder(Builder):
    steps: list[fx.Node]

    def view(self, node: fx.Node, base: Resolve) -> fx.Node:
        if isinstance(self.program.value(node), int) or stays_outside(self.program, node):
            return self.current(node)
        return super().view(node, base)


@dataclass(frozen=True)
class _Prepared:
    piece: Piece
    sources: list[fx.Node]
    outputs: list[fx.Node]
    outcome: Callable[[Any], Outcome]
    writes: list[int]


def _varying(loop: Loop) -> set[fx.Node]:
    """The integers of a body that take values which no sampled trip has, so that they cannot be constants."""
    start = next(iter(loop.body.nodes))
    values: dict[fx.Node, list[int]] = {start: list(loop.starts)}
    outer = set()
    for node in loop.body.nodes:
        if node.op == "placeholder" and node is not start and isinstance(NodeInfo(node).tensor_meta, int):
            outer.add(node)
        elif (
            node.all_input_nodes
            and set(node.all_input_nodes) <= {*values, *outer}
            and not hasattr(node.target, "_schema")
        ):
            if outer & set(node.all_input_nodes):
                outer.add(node)
            elif node.op == "call_function" and not isinstance(node.target, Loop):
                columns = [
                    values[each] if isinstance(each, fx.Node) else [each] * len(loop.starts)
                    for each in node.args
                ]
                values[node] = list(map(node.target, *columns))
    sampled = [loop.starts.index(each) for each in loop.samples()]
    return outer | {node for node, taken in values.items() if set(taken) != {taken[at] for at in sampled}}
