"""Propagates metadata through a graph, and gives each node its storage and cost."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.effects import is_differentiable, is_foreign, is_operator, written_arguments
from snugfit.internal.graphs import CustomFunction, NodeInfo
from snugfit.internal.layouts import NOT_LAZY, LazyBits, lazy_bits_after, span_bytes
from snugfit.internal.operators import COPIES_STORAGE, infer, instances, substitute
from snugfit.internal.sizes import followed, in_numbers, resolved
from snugfit.plugin import Cost, GraphFacts, NodeFacts, OpCall, TensorMetadata
from snugfit_meta_prop._analysis.liveness import least_peak_of, timeline_of
from snugfit_meta_prop._autodiff import pure_call, step_of
from snugfit_meta_prop._autodiff.unmirrored import is_unverified
from snugfit_meta_prop._calls.price import declared_cost, pricer
from snugfit_meta_prop._ops.products import repeated_weight_bytes

_INTEGER_FUNCTIONS = {operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg, min, max}
_INTEGER_FUNCTIONS |= {operator.index}
_FREE = Cost()
_READS_LAZY_VIEWS = {torch.ops.aten.clone.default, torch.ops.aten.copy_.default}


def analyse(graph: fx.Graph, device: torch.device) -> GraphFacts:
    propagation = _Propagation(device)
    for node in graph.nodes:
        propagation.facts[node] = propagation.visit(node)
    timeline, at_peak = timeline_of(graph, propagation.facts)
    step = None
    # What autograd itself would do is only priced, so symbols would gain nothing there.
    if is_differentiable(graph) and not (NodeInfo(graph.output_node()).forward_only or followed()):
        step = step_of(graph, propagation.facts, device, partial(analyse, device=device))
        timeline[-1] = step.eager.peak_bytes
        propagation.unknown += _unknown_in_the_backward_pass(propagation.facts, step.eager)
    facts = GraphFacts(
        device,
        propagation.facts,
        timeline,
        at_peak,
        propagation.unknown,
        propagation.price,
        hardware(device).rounded,
        step,
        partial(pure_call, graph, propagation.facts, partial(analyse, device=device)),
    )
    least = max(least_peak_of(facts), step.eager.least_peak_bytes if step else 0)
    return replace(facts, doubtful_bytes=max(facts.peak_bytes - least, 0))


def _unknown_in_the_backward_pass(forward: Mapping[fx.Node, NodeFacts], joint: GraphFacts) -> list[fx.Node]:
    learning = (node for node, each in forward.items() if each.call and NodeInfo(node).requires_grad)
    unmeasured = [node for node in learning if is_unverified(forward[node].call)]  # type: ignore[arg-type]
    return unmeasured + [
        node for node in joint.unknown if NodeInfo(node).backward and is_operator(node.target)
    ]


class _Known(NamedTuple):
    """What follows from a call alone. Repeated layers share it."""

    found: Any
    cost: Cost
    new_bytes: Sequence[int]
    is_unknown: bool
    repeated_weight_bytes: int


class _Propagation:
    def __init__(self, device: torch.device) -> None:
        self.device, self.price = device, pricer()
        self.facts: dict[fx.Node, NodeFacts] = {}
        self.unknown: list[fx.Node] = []
        self._items: dict[fx.Node, list[tuple[fx.Node | None, int]]] = {}
        """For a node with several results: the storage that each shares, or the bytes that it takes."""
        self._bodies: dict[fx.Graph, Cost] = {}
        self._calls: dict[OpCall, _Known] = {}
        self._lazy_items: dict[tuple[Any, ...], LazyBits] = {}

    def visit(self, node: fx.Node) -> NodeFacts:
        if node.op == "call_function" and is_operator(node.target):
            return self._operator(node)
        if node.target is operator.getitem and node.args[0] in self._items:
            source, index = node.args
            shared, size = self._items[source][index]  # type: ignore[index]
            bits = self._lazy_items.get(node.args, NOT_LAZY)
            return NodeFacts(self.facts[source].value[index], None, shared or node, size, (), _FREE, bits)  # type: ignore[index]
        if node.target in _INTEGER_FUNCTIONS:
            return NodeFacts(node.target(*self._values(node.args)), None, node, 0, (), _FREE)
        info = NodeInfo(node)
        if info.function is not None:
            return self._function(node, info.function)
        if info.body is not None:
            return self._subcall(node, info.body)
        if info.passes_through is not None:
            given: Any = node.args[info.passes_through :]
            self._items[node] = [(each and self.facts[each].storage, 0) for each in given]
        writes = tuple(self.facts[cast(fx.Node, node.args[at])].storage for at in info.writes)
        value, cost = resolved(info.tensor_meta), info.cost
        if info.outcome is not None:
            value, cost = info.outcome(self._values(node.args))
            self._items[node] = [(None, self._span(each)) for each in value]
            cost = replace(cost, doubtful_bytes=cost.temporary_bytes)
        return NodeFacts(value, None, node, 0, writes, cost, info.lazy_bits)

    def _values(self, arguments: Any) -> Any:
        return substitute(resolved(arguments), fx.Node, lambda each: self.facts[each].value)

    def _span(self, tensor: TensorMetadata) -> int:
        return self._bytes(tensor, span_bytes(in_numbers(tensor)))

    def _bytes(self, tensor: TensorMetadata, size: int) -> int:
        return hardware(self.device).rounded(size) if tensor.device == self.device else 0

    def _learn(self, call: OpCall) -> _Known:
        priced = in_numbers(call) if followed() else call
        found, cost = infer(call), self.price(priced)
        outputs = list(instances(found.output, TensorMetadata))
        if all(tensor.device != self.device for tensor in (*outputs, *call.inputs)):
            cost = replace(cost, temporary_bytes=0, doubtful_bytes=0, is_guess=False)
        is_unknown = cost.is_guess or (is_foreign(call.op) and declared_cost(priced) is None)
        results = zip(outputs, found.storage_bytes, found.aliases, strict=True)
        sizes = [self._bytes(output, size) if alias is None else 0 for output, size, alias in results]
        return _Known(found, cost, sizes, is_unknown, repeated_weight_bytes(priced))

    def _operator(self, node: fx.Node) -> NodeFacts:
        tensors: list[fx.Node] = []

        def value_of(operand: fx.Node) -> Any:
            if _is_tensor(value := self.facts[operand].value):
                tensors.append(operand)
            return value

        call = OpCall(node.target, *substitute(resolved((node.args, node.kwargs)), fx.Node, value_of))
        if (known := self._calls.get(call)) is None:
            known = self._calls[call] = self._learn(call)
        found, cost, sizes, is_unknown, repeated = known
        self.unknown += [node] * is_unknown
        written = instances(written_arguments(node.target, node.args, node.kwargs), fx.Node)
        writes = tuple(self.facts[each].storage for each in written)
        if repeated and not NodeInfo(self.facts[tensors[1]].storage).requires_grad:
            cost = _with_more(cost, repeated, repeated)
        storages = [
            (None, size) if alias is None else (self.facts[tensors[alias]].storage, 0)
            for alias, size in zip(found.aliases, sizes, strict=True)
        ]
        if call.op in COPIES_STORAGE and _is_tensor(whole := self._values(self.facts[tensors[0]].storage)):
            storages = [(None, max(storages[0][1], self._span(whole)))]
        given = [self.facts[each].lazy_bits for each in tensors]
        bits = [
            lazy_bits_after(call.op, *each, given)
            for each in zip(found.lazy_bits, found.aliases, strict=True)
        ]
        if any(map(any, given)) and not (call.op.is_view or call.op in _READS_LAZY_VIEWS):
            # Torch resolves each into a copy, though a product can do without where it is transposed too.
            lazy = [value for value, each in zip(in_numbers(call).inputs, given, strict=True) if any(each)]
            copies = sum(self._bytes(value, value.nbytes) for value in lazy)
            cost = _with_more(cost, copies, copies)
        if _is_tensor(found.output):
            return NodeFacts(
                found.output, call, storages[0][0] or node, storages[0][1], writes, cost, bits[0]
            )
        if sizes:
            places = [(node, at) for at, each in enumerate(found.output) if _is_tensor(each)]
            self._lazy_items.update(zip(places, bits, strict=False))
            supply = iter(storages)
            self._items[node] = [next(supply) if _is_tensor(each) else (None, 0) for each in found.output]
            # Each result belongs to the `getitem` that follows; until then it counts as a temporary.
            for _, size in storages:
                cost = _with_more(cost, size, size - hardware(self.device).without_remainder(size))
        return NodeFacts(found.output, call, node, 0, writes, cost)

    def _subcall(self, node: fx.Node, body: fx.Graph) -> NodeFacts:
        if body not in self._bodies:
            inner = analyse(body, self.device)
            self._bodies[body] = Cost(inner.flops, inner.peak_bytes, inner.seconds, inner.doubtful_bytes)
            self.unknown += inner.unknown
        values = NodeInfo(node).tensor_meta
        self._items[node] = [(None, self._span(each)) for each in values]
        return NodeFacts(values, None, node, 0, (), self._bodies[body])

    def _function(self, node: fx.Node, function: CustomFunction) -> NodeFacts:
        inner = analyse(function.body, self.device)
        outer: dict[object, fx.Node] = {each.name: self.facts[each].storage for each in node.all_input_nodes}
        returned = instances(function.body.output_node().args, fx.Node)
        storages = [inner.nodes[each].storage for each in returned]
        self._items[node] = [(outer.get(each.target), inner.nodes[each].allocated_bytes) for each in storages]
        self.unknown += [node] if function.backward is None else inner.unknown
        is_uneven = any(each.cost.is_uneven for each in inner.nodes.values())
        cost = Cost(inner.flops, inner.peak_bytes, inner.seconds, inner.doubtful_bytes, is_uneven=is_uneven)
        return NodeFacts(resolved(NodeInfo(node).tensor_meta), None, node, 0, (), cost)


def _with_more(cost: Cost, size: int, doubtful: int) -> Cost:
    total = cost.temporary_bytes + size
    return replace(cost, temporary_bytes=total, doubtful_bytes=cost.doubtful_bytes + doubtful)


def _is_tensor(value: object) -> bool:
    return isinstance(value, TensorMetadata)
