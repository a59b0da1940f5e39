"""Replaces runs of a plan's operators by generated kernels, where that is faster and stays in the budget."""

import operator
from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import substitute
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import only_numbers, with_values
from snugfit.plugin import GraphFacts, TensorMetadata
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._emit.graph import overwrite_dead_operands
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._emit.samples import SymbolKeeper, sample_values
from snugfit_autochunk._fuse.grouping import Grouping
from snugfit_autochunk._fuse.groups import Designs, Example, KernelGroup
from snugfit_autochunk._fuse.memory import StorageOrigin, StorageOrigins
from snugfit_autochunk._fuse.spelling import spelled_for_fusing
from snugfit_autochunk._generate.kernel import Compilation, Kernel
from snugfit_autochunk._graphs import PlanInfo, label
from snugfit_autochunk._search.program import Operation, Program


def fuse_graph(graph: fx.Graph, device: torch.device, limit: float) -> tuple[fx.Graph, GraphFacts] | None:
    """None if nothing is gained. `graph` stays as it is."""
    fuser = _Fuser(device)
    with only_numbers():
        made = fuser.fused(graph, None, limit, 1, {})
        return None if made is None else (made, analyse(made, device))


class _Fuser:
    def __init__(self, device: torch.device) -> None:
        self._device, self._designs, self._samples = device, Designs(), sample_values()
        self._kernels: dict[Hashable, Kernel] = {}
        self._compilation = Compilation()

    def _facts(self, graph: fx.Graph, loop: Loop | None) -> list[GraphFacts]:
        """For each shape of piece, from the largest."""
        if loop is None:
            return [analyse(graph, self._device)]
        (other := copy(loop)).body = graph
        trips = sorted(other.trips(self._device), key=lambda each: (-each[0].seconds, -each[1]))
        return [facts for facts, _ in trips]

    def fused(
        self, source: fx.Graph, loop: Loop | None, limit: float, runs: int, outer: dict[str, StorageOrigin]
    ) -> fx.Graph | None:
        """A call runs the graph `runs` times. `outer` says, by name, where a body's inputs lie."""
        graph = spelled_for_fusing(source)
        trips = self._facts(graph, loop)
        program = Program(graph, trips[0])
        places = StorageOrigins(program, outer)
        grouping = Grouping(program, places, self._designs, limit, runs)
        has_changed = False
        for step in program.operations:
            if isinstance(step.node.target, Loop):
                room = limit - grouping.held_beside(step)
                has_changed |= self._fuse_body(step.node, step.node.target, room, runs, places)
        if has_changed:
            trips = self._facts(graph, loop)
            grouping = Grouping(Program(graph, trips[0]), places, self._designs, limit, runs)
        examples = list(map(Example, trips))
        for values in self._samples[1:]:
            with with_values(values):
                examples += [Example(each, values) for each in self._facts(graph, loop)]
        grouped = grouping.run(examples)
        has_groups = any(isinstance(each, KernelGroup) for each in grouped)
        for order in [grouped] * has_groups + [grouping.program.operations] * has_changed:
            made = self._assembled(grouping.program, order, trips)
            overwrite_dead_operands(made, self._facts(made, loop)[0])
            if max(each.peak_bytes for each in self._facts(made, loop)) <= limit:
                return made
        return None

    def _fuse_body(self, node: fx.Node, loop: Loop, limit: float, runs: int, places: StorageOrigins) -> bool:
        inputs = zip(loop.body.find_nodes(op="placeholder")[1:], node.args, strict=True)
        outer = {inner.name: places.origin(given) for inner, given in inputs}
        if (body := self.fused(loop.body, loop, limit, runs * len(loop.starts), outer)) is None:
            return False
        node.target = loop = copy(loop)
        loop.body = body
        NodeInfo(node).cost = loop.cost(self._device)
        return True

    def _assembled(
        self, program: Program, order: Sequence[Operation | KernelGroup], trips: Sequence[GraphFacts]
    ) -> fx.Graph:
        builder = SymbolKeeper(program)
        for node in program.graph.find_nodes(op="placeholder"):
            builder.current(node)
        for each in order:
            if isinstance(each, KernelGroup):
                self._add(builder, each, trips)
            else:
                builder.latest.update(builder.run(each))
        return builder.finish()

    def _add(self, builder: Builder, group: KernelGroup, trips: Sequence[GraphFacts]) -> None:
        inputs, last = group.inputs(Example(trips[0])), group.members[-1].node
        key = group.recipe.key, tuple(isinstance(x, TensorMetadata) and (x.dtype, x.ndim) for x in inputs)
        if key not in self._kernels:
            self._kernels[key] = Kernel(group.recipe, inputs, self._compilation)
        kernel = self._kernels[key]
        invocations = (kernel.invocation(group.inputs(Example(facts))) for facts in trips)
        self._compilation.invocations |= {each.variant: each for each in invocations if each}
        args: Any = substitute(group.sources, fx.Node, lambda each: builder.view(each, builder.current))
        call = builder.add(last, kernel, args, {}, label(last, "fused"))
        info = PlanInfo(call)
        info.is_compiled = info.is_generated = True
        info.recomputed_share = builder.note_run(group.members)
        info.outcome, info.writes, info.kind = kernel.outcome, group.recipe.written, key
        count = 0
        for output, node in zip(group.recipe.outputs, group.results, strict=True):
            if output.into is None:
                builder.latest[node] = builder.add(node, operator.getitem, (call, count), {}, node.name)
                NodeInfo(builder.latest[node]).tensor_meta, count = builder.value_of(node), count + 1
            else:
                builder.latest[node] = args[output.into]
