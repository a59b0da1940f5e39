"""Hands loop bodies, and the code between loops, to Inductor. What would break the budget stays as it is."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import fx

from snugfit.internal.graphs import NodeInfo, Outcome
from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._compile.grouping import can_compile, groups_of, is_product, stays_outside
from snugfit_autochunk._compile.piece import Piece, has_compiler, report_failure
from snugfit_autochunk._emit.builder import Builder, Resolve
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._graphs import label
from snugfit_autochunk._search.program import Operation, Program

_ALIGNMENT = 16


def compile_graph(graph: fx.Graph, facts: GraphFacts, budget: int) -> tuple[fx.Graph, bool]:
    """`graph` fits `budget`, and so does the result. The flag is False if that left a piece uncompiled."""
    compiler = _Compiler(graph, [facts], budget, ())
    return compiler.run(), compiler.complete


class _Compiler:
    """`trips` has the facts of a loop's body for each shape of piece, or those of a whole graph."""

    def __init__(self, graph: fx.Graph, trips: Sequence[GraphFacts], limit: int, varying: Any) -> None:
        self._trips, self._limit, self._device = trips, limit, trips[0].device
        for node, known in trips[0].nodes.items():
            if known.writes and known.storage is not node and isinstance(node.args[0], fx.Node):
                node.replace_all_uses_with(node.args[0])
        self.complete = True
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
        trips = [facts for facts, _ in loop.trips(self._device)]
        inner = _Compiler(loop.body, trips, limit, _varying(loop))
        loop.body = inner.run()
        self.complete &= inner.complete
        NodeInfo(step.node).cost = loop.cost(self._device)

    def _piece(self, group: list[Operation]) -> _Prepared | None:
        if not has_compiler(self._device):
            return None
        if not can_compile(self._program, group[0], self._varying) or all(map(is_product, group)):
            return None
        builder = _PieceBuilder(self._program)
        for step in group:
            builder.latest.update(builder.run(step))
        inside = {step.node for step in group} | {node for step in group for node in step.results}
        outputs = [n for step in group for n in step.results if self._is_result(n, inside)]
        builder.graph.output(tuple(builder.latest[node] for node in outputs))
        name = label(group[-1].node, "compiled")
        piece = Piece(builder.graph, name, [self._is_aligned(source) for source in builder.sources])
        outcomes: dict[Hashable, Outcome] = {}
        try:
            for facts in self._trips:
                inputs = tuple(facts.nodes[source].value for source in builder.sources)
                variant = piece.prepare(inputs, facts)
                flops = sum(facts.nodes[step.node].cost.flops for step in group)
                values = tuple(facts.nodes[node].value for node in outputs)
                outcomes[inputs] = Outcome(values, Cost(flops, variant.peak_bytes, variant.seconds))
        except Exception as error:
            report_failure(error, self._device)
            return None
        written = {storage for step in group for storage in step.facts.writes}
        writes = [at for at, source in enumerate(builder.sources) if source in written]
        return _Prepared(piece, builder.sources, outputs, outcomes, writes)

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
        builder, calls = Builder(self._program), {}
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
            NodeInfo(call).outcomes, NodeInfo(call).writes = prepared.outcomes, prepared.writes
            for index, node in enumerate(prepared.outputs):
                builder.latest[node] = builder.add(node, operator.getitem, (call, index), {}, node.name)
        return builder.finish(), calls

    def _over_budget(self, graph: fx.Graph, calls: dict[int, fx.Node]) -> set[int]:
        over = set()
        for trip in self._trips:
            sources = self._program.graph.find_nodes(op="placeholder")
            for node, source in zip(graph.find_nodes(op="placeholder"), sources, strict=True):
                NodeInfo(node).tensor_meta = trip.nodes[source].value
            peaks = dict(zip(graph.nodes, analyse(graph, self._device).timeline, strict=True))
            over |= {at for at, call in calls.items() if peaks[call] > self._limit}
            if not over and max(peaks.values()) > self._limit:
                return set(calls)
        return over


class _PieceBuilder(Builder):
    def view(self, node: fx.Node, base: Resolve) -> fx.Node:
        if isinstance(self.program.value(node), int) or stays_outside(self.program, node):
            return self.current(node)
        return super().view(node, base)


@dataclass(frozen=True)
class _Prepared:
    piece: Piece
    sources: list[fx.Node]
    outputs: list[fx.Node]
    outcomes: dict[Hashable, Outcome]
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
