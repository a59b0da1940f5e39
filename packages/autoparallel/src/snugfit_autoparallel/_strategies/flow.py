"""A captured call as the data flow that is sharded."""

import hashlib
import operator
from functools import cached_property
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.effects import is_operator, is_random, prune
from snugfit.internal.graphs import NodeInfo, place_of, retargeted
from snugfit.internal.operators import instances, substitute
from snugfit.internal.planning import Trace, analyse, capture_of
from snugfit.plugin import Call, TensorMetadata


class DataFlow(Sealed):
    """`nodes` are those that have strategies: the inputs and the operators."""

    def __init__(self, trace: Trace, names: dict[str, str], device: torch.device | None = None) -> None:
        """`names` maps each path to a parameter to its name in `named_parameters`."""
        if trace.capture.gap is not None:
            raise SnugfitError(f"Only a call that is traced whole can be sharded: {trace.capture.gap}.")
        assert trace.facts.purified is not None
        pure, self.device = trace.facts.purified(), trace.device
        self.graph, self.epilogue = pure.forward, fx.GraphModule({}, pure.epilogue)
        if obstacle := pure.obstacle or next(filter(None, map(_obstacle, self.graph.nodes)), None):
            raise SnugfitError(f"The call cannot be sharded: {obstacle}.")
        prune(self.graph)
        given = list(self.graph.find_nodes(op="placeholder"))
        later = zip(given, pure.epilogue.find_nodes(op="placeholder"), strict=False)
        self.kept_whole = {node for node, twin in later if twin.users}
        """The inputs that the call writes into, or returns."""
        self.inputs = _in_order_of_use(self.graph, self.kept_whole)
        self.places = list(map({node: at for at, node in enumerate(given)}.__getitem__, self.inputs))
        """Of `inputs`, among the capture's."""
        self.nodes = [n for n in self.graph.nodes if n.op == "placeholder" or is_operator(n.target)]
        self.results: Any = self.graph.output_node().args[0]
        self.parameters = {n: names[path] for n in self.inputs if (path := NodeInfo(n).state or "") in names}
        self.trains = trace.differentiable
        self.is_random = any(
            is_random(n.target, n.args, n.kwargs) for n in self.nodes if n.op != "placeholder"
        )
        for node in self.graph.nodes:
            if node.op != "placeholder":
                NodeInfo(node).requires_grad = False
        self.facts = analyse(self.graph, self.device)
        self.priced, graph = self.facts, self.graph
        """The same facts on the device that is planned for."""
        if device is not None:
            graph, device = retargeted(graph, device)
            self.priced = analyse(graph, device)
        self.costs = {
            node: self.priced.nodes[twin].cost
            for node, twin in zip(self.graph.nodes, graph.nodes, strict=True)
        }

    def value(self, node: fx.Node) -> TensorMetadata:
        value: TensorMetadata = self.facts.nodes[node].value
        return value

    def outputs(self, node: fx.Node) -> list[TensorMetadata]:
        return list(instances(self.facts.nodes[node].value, TensorMetadata))

    def learns(self, node: fx.Node) -> bool:
        return self.trains and bool(NodeInfo(node).needs_gradient)

    @cached_property
    def constants(self) -> str:
        """The operators' arguments that are no tensors, which all ranks must share."""
        calls = [(node.args, node.kwargs) for node in self.nodes]
        blank = substitute(calls, (fx.Node, torch.device, torch.Generator), lambda _: None)
        return hashlib.sha256(repr(blank).encode()).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for calls whose nodes have the same strategies, on any device."""
        places = {node: at for at, node in enumerate(self.graph.nodes)}
        outline = [
            (
                self.parameters.get(node) or str(node.target) * is_operator(node.target),
                (sorted if node.op == "output" else list)([places[each] for each in operands(node)]),
                [(each.shape, each.dtype) for each in self.outputs(node)],
                self.learns(node),
            )
            for node in self.graph.nodes
        ]
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:32]


def forward_trace(call: Call) -> Trace:
    """Only each rank's own backward pass is worth the time of analysing it."""
    call._stays_flat = True
    capture = capture_of(call)
    NodeInfo(capture.graph.output_node()).forward_only = True
    return Trace(call, capture=capture)


def operands(node: fx.Node) -> list[fx.Node]:
    """In the order of `OpCall.inputs`."""
    return list(instances((node.args, node.kwargs), fx.Node))


def maker(node: fx.Node) -> fx.Node:
    """The node whose strategy decides where this value lies."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _in_order_of_use(graph: fx.Graph, kept: set[fx.Node]) -> list[fx.Node]:
    """Reorders the inputs and drops idle ones, which differ between a real model and a meta one."""
    given = list(graph.find_nodes(op="placeholder"))
    arguments = [node for node in given if NodeInfo(node).state is None]
    read = [each for node in graph.nodes for each in node.all_input_nodes if each.op == "placeholder"]
    inputs = list(dict.fromkeys([*arguments, *read, *sorted(kept, key=lambda n: NodeInfo(n).state or "")]))
    for node in set(given).difference(inputs):
        graph.erase_node(node)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        first.prepend(node)
    return inputs


def _obstacle(node: fx.Node) -> str | None:
    if NodeInfo(node).watcher is not None:
        return f"a tensor {place_of(node)} has a hook or retains its gradient"
    if node.op != "call_function" or is_operator(node.target) or node.target is operator.getitem:
        return None
    name = getattr(node.target, "name", node.name)
    return f"{name} {place_of(node)} is a custom autograd Function, a hook, or a write with no pure form"
