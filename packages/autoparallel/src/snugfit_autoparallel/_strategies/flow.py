"""A captured call as the data flow that is sharded."""

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import cast

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.effects import is_operator, is_random, prune
from snugfit.internal.graphs import NodeInfo, main_device, place_of, retargeted
from snugfit.internal.operators import instances, substitute
from snugfit.internal.planning import Trace, analyse, as_it_stands, capture_of
from snugfit.plugin import Call, TensorMetadata
from snugfit_autoparallel._spec import ShardingSpec


class UnsplittableError(SnugfitError):
    """`snugfit.fit` can still run such a call on a mesh, whole on each rank."""


class DataFlow(Sealed):
    """`nodes` are those that have strategies: the inputs and the calls."""

    def __init__(
        self,
        trace: Trace,
        names: dict[str, str],
        device: torch.device | None = None,
        given: Mapping[int, ShardingSpec] | None = None,
        general: fx.Graph | None = None,
    ) -> None:
        """`names` maps each path to a parameter to its name in `named_parameters`. `given` says how those of
        the call's tensors lie that are not whole on every rank. `general` is the graph with symbols, while
        those are followed."""
        if trace.capture.gap is not None:
            raise UnsplittableError(f"Only a call that is traced whole can be split: {trace.capture.gap}.")
        facts = trace.facts if general is None else analyse(general, trace.device)
        assert facts.purified is not None
        pure, self.device = facts.purified(), trace.device
        self.graph, self.epilogue_graph, self.epilogue = (
            pure.forward,
            pure.epilogue,
            as_it_stands(pure.epilogue),
        )
        obstacles = chain(map(_obstacle, self.graph.nodes), _hidden_reads(trace.graph))
        if obstacle := pure.obstacle or next(filter(None, obstacles), None):
            raise UnsplittableError(f"The call cannot be split: {obstacle}.")
        prune(self.graph)
        self.call_plainly, every = pure.call_plainly, list(self.graph.find_nodes(op="placeholder"))
        self.given = {every[at]: spec for at, spec in (given or {}).items()}
        later = list(zip(every, pure.epilogue.find_nodes(op="placeholder"), strict=False))
        self.kept_whole = {node for node, twin in later if twin.users}
        """The inputs that the call writes into, or returns."""
        if not self.kept_whole.isdisjoint(self.given):
            raise UnsplittableError(
                "The call cannot be split: it writes into a DTensor, or returns one as it is."
            )
        self.inputs = _in_order_of_use(self.graph, self.kept_whole)
        self.places = list(map({node: at for at, node in enumerate(every)}.__getitem__, self.inputs))
        """Of `inputs`, among the capture's."""
        self.nodes = [n for n in self.graph.nodes if n.op != "output" and n.target is not operator.getitem]
        self.results = cast(Sequence[fx.Node], self.graph.output_node().args[0])
        own = _only_written_into({twin for node, twin in later if NodeInfo(node).state}, pure.epilogue)
        self.handed_over = {node for at, node in enumerate(self.results) if at not in own}
        """The results that the caller gets, and so may pass to another split call."""
        self.parameters = {n: names[path] for n in self.inputs if (path := NodeInfo(n).state or "") in names}
        self.trains = trace.differentiable
        self.is_random = any(map(draws, self.nodes))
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
        outline += [(places[node], str(spec)) for node, spec in self.given.items()]  # type: ignore[misc]
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:32]


def forward_trace(call: Call, device: torch.device | None = None) -> Trace:
    """Only each rank's own backward pass is worth the time of analysing it. `device` is for meta tensors."""
    call._stays_flat = True
    capture = capture_of(call)
    NodeInfo(capture.graph.output_node()).forward_only = True
    return Trace(call, device if main_device(capture.graph).type == "meta" else None, capture)


def draws(node: fx.Node) -> bool:
    return (
        is_random(node.target, node.args, node.kwargs) if is_operator(node.target) else NodeInfo(node).draws
    )


def title_of(node: fx.Node) -> str:
    return str(node.target) if is_operator(node.target) else node.target.__name__  # type: ignore[union-attr]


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


def _only_written_into(inputs: set[fx.Node], epilogue: fx.Graph) -> set[object]:
    """The places of those results."""
    taken = (node for node in epilogue.nodes if node.target is operator.getitem)
    return {
        node.args[1]
        for node in taken
        if node.args[0].name == "results" and all(user.args[0] in inputs for user in node.users)
    }


def _obstacle(node: fx.Node) -> str | None:
    is_watched = NodeInfo(node).watcher is not None
    return f"a tensor {place_of(node)} has a hook or retains its gradient" if is_watched else None


def _hidden_reads(traced: fx.Graph) -> Iterator[str]:
    """A custom `Function` runs its own code, which would find a weight's shard where it looks for the
    weight."""
    weights = {node.name for node in traced.find_nodes(op="placeholder") if NodeInfo(node).is_parameter}
    for node in traced.nodes:
        if (function := NodeInfo(node).function) is not None:
            read = {each.target for each in function.body.find_nodes(op="placeholder")}
            pairs = zip(node.args, function.apply.slots, strict=False)
            if weights.intersection(read) - {each.name for each, slot in pairs if slot is not None}:
                yield f"{title_of(node)} {place_of(node)} reads weights that are not among its arguments"
