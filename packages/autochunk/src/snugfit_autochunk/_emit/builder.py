"""Writes a new graph from the operations of an old one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import is_operator
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import substitute
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._emit.index import Arithmetic, Index
from snugfit_autochunk._graphs import PlanInfo, label
from snugfit_autochunk._run.transfers import HostMemory
from snugfit_autochunk._search.program import Operation, Program, Transfer

Resolve = Callable[[fx.Node], fx.Node]


class Writer:
    """Adds operators at the end of a graph, named after the node of the model that they stand for."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.arithmetic = Arithmetic(self.graph)
        self._inputs: dict[fx.Node, fx.Node] = {}
        self._last_input: fx.Node | None = None

    @property
    def sources(self) -> list[fx.Node]:
        """The nodes of the other graph that the placeholders made by `input` stand for."""
        return list(self._inputs)

    def placeholder(self, name: str, value: Any) -> fx.Node:
        after = self._last_input
        with self.graph.inserting_before(None) if after is None else self.graph.inserting_after(after):
            node = self._last_input = self.graph.placeholder(name)
        NodeInfo(node).tensor_meta = value
        return node

    def input(self, source: fx.Node, value: Any = None) -> fx.Node:
        if source not in self._inputs:
            node = self.placeholder(source.name, NodeInfo(source).tensor_meta if value is None else value)
            info, given = NodeInfo(node), NodeInfo(source)
            info.state, info.requires_grad, info.is_fetched = (
                given.state,
                given.requires_grad,
                given.is_fetched,
            )
            self._inputs[source] = node
        return self._inputs[source]

    def add(self, origin: fx.Node, target: Any, args: Any, kwargs: Any, name: str | None = None) -> fx.Node:
        args, kwargs = substitute((tuple(args), dict(kwargs)), Index, self.arithmetic.node)
        if name is None:
            name = (
                origin.name
                if target is origin.target
                else label(origin, target.overloadpacket.__name__.strip("_"))
            )
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        NodeInfo(node).update(NodeInfo(origin).provenance())
        return node

    def call(self, origin: fx.Node, op: Any, *args: Any) -> fx.Node:
        return self.add(origin, op, args, {})

    def allocate(self, origin: fx.Node, value: TensorMetadata, name: str) -> fx.Node:
        options = {"dtype": value.dtype, "device": value.device}
        layout = list(value.shape), list(value.stride)
        buffer = self.add(origin, torch.ops.aten.empty_strided.default, layout, options, name)
        NodeInfo(buffer).tensor_meta = value
        return buffer

    def emitter(self, origin: fx.Node) -> Callable[..., Any]:
        """The `emit` of an axis rule."""

        def emit(op: Any, *args: Any, **kwargs: Any) -> Any:
            node = self.add(origin, op, args, kwargs)
            count = len(op._schema.returns)
            if op is origin.target and isinstance(several := NodeInfo(origin).tensor_meta, list):
                count = len(several)
            elif count < 2:
                return node
            return tuple(
                self.add(origin, operator.getitem, (node, at), {}, f"{node.name}_{at}") for at in range(count)
            )

        return emit


class Builder(Writer):
    """Copies a program step by step. Views are made when needed, of the latest copy of their base."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.latest: dict[fx.Node, fx.Node] = {}
        self.on_host: dict[fx.Node, fx.Node] = {}
        """For each storage that has been there, the node that stands for its bytes."""
        self._views: dict[tuple[fx.Node, ...], fx.Node] = {}
        self._ran: set[fx.Node] = set()

    def value_of(self, node: fx.Node) -> Any:
        return self.program.value(node)

    def to_host(self, storage: fx.Node, function: Any, kind: Any, *args: Any) -> fx.Node:
        """Adds a node that takes host memory for the storage."""
        is_whole = storage in self.program.taken_from_host
        host = HostMemory.of(self.program.facts.device, is_whole)
        node = self.add(storage, function, (host, *args), {}, f"{storage.name}_{function.__name__}")
        NodeInfo(node).transfer, NodeInfo(node).host_share = kind, is_whole
        return node

    def current(self, node: fx.Node) -> fx.Node:
        """What is not in the new graph yet becomes its input, so a part of a program can be built alone."""
        if node not in self.latest:
            self.latest[node] = self.input(node, self.value_of(node))
        return self.latest[node]

    def view(self, node: fx.Node, base: Resolve) -> fx.Node:
        if not self.program.is_derived(node):
            return base(node)
        inputs = {each: self.view(each, base) for each in node.all_input_nodes}
        key = (node, *inputs.values())
        if key not in self._views:
            self._views[key] = self._copy(node, inputs.__getitem__)
        return self._views[key]

    def run(self, step: Operation, base: Resolve | None = None) -> dict[fx.Node, fx.Node]:
        """Adds a step whole, and returns its results."""
        copy = self._copy(step.node, lambda each: self.view(each, base or self.current))
        NodeInfo(copy).recomputed_share = self.note_run([step])
        return {
            node: copy if node is step.node else self._copy(node, lambda _: copy) for node in step.results
        }

    def note_run(self, steps: Sequence[Operation]) -> float:
        """Returns the share of their time that is recomputation. `Transfer`s have none."""
        total = again = 0.0
        for step in (each for each in steps if not isinstance(each, Transfer)):
            seconds = in_numbers(step.facts.cost.seconds)
            total += seconds
            again += seconds * (1 if step.node in self._ran else NodeInfo(step.node).recomputed_share)
            self._ran.add(step.node)
        return again / total if total else 0

    def _copy(self, node: fx.Node, resolve: Resolve) -> fx.Node:
        copy = self.add(node, node.target, *substitute((node.args, dict(node.kwargs)), fx.Node, resolve))
        if not is_operator(node.target):
            NodeInfo(copy).update(NodeInfo(node))
        elif PlanInfo(node).rng_slot is not None:
            PlanInfo(copy).rng_slot = PlanInfo(node).rng_slot
        NodeInfo(copy).tensor_meta = self.value_of(node)
        return copy

    def finish(self) -> fx.Graph:
        outputs = self.program.graph.output_node().args[0]
        self.graph.output(substitute(outputs, fx.Node, lambda node: self.view(node, self.current)))
        return self.graph
