"""Captured calls, and the bounded cache of them."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._call.capture import Capture
from snugfit._graph.devices import main_device, retargeted
from snugfit._graph.effects import is_differentiable, is_foreign, is_operator, is_random
from snugfit._graph.fitted import FittedGraph, SymbolicGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._hardware.devices import CPU
from snugfit._memory.timeline import Timeline, Use
from snugfit._operators.values import instances
from snugfit._plan.doubts import CHECK, Doubt, doubts_about
from snugfit._plan.hooks import analyse, capture_of
from snugfit._python.collector import without_collections
from snugfit._python.interrupts import interruptible
from snugfit._text.sizes import format_size
from snugfit._torch_private import storage_id, unobserved

_MOST_KEYS, _MOST_BRANCHES = 32, 4
# A loss outside the model commonly holds a log-softmax and two gradients, each as large as the output.
_FOR_AN_OUTER_LOSS = 3


class Analysed:
    """A graph with what it needs when run as it stands."""

    symbolic: SymbolicGraph | None = None
    """The same graph with symbols, if its plan is to serve other sizes too."""
    keeps_its_plan = False
    """No other graph can share it, so the cache of plans need not hold it."""
    cause = "the first call"
    """For the report: why it is planned, if it is."""

    @interruptible
    def __init__(self, graph: fx.Graph, device: torch.device | None = None) -> None:
        self.graph, self.device = (graph, main_device(graph)) if device is None else retargeted(graph, device)
        with unobserved(), without_collections():
            self.facts = analyse(self.graph, self.device)
        self.peak_bytes: int = self.facts.peak_bytes
        self.seconds = (self.facts.step.eager if self.facts.step else self.facts).seconds
        self.differentiable = is_differentiable(graph)
        self.ceiling: int | None = None
        """A budget that replaces "auto" after the device ran out of memory."""
        self.floor = 0
        """The smallest budget that a plan meets, once a smaller one has been tried."""
        self.is_in_doubt = False
        """It has run as it is in a budget that is only not known to be too small."""

    @cached_property
    def has_hidden_effects(self) -> bool:
        """It may change more than its inputs and the default generators."""
        for node in self.graph.nodes:
            is_hook = NodeInfo(node).statement == "hook"
            if is_hook and any(each.op == "placeholder" for each in node.all_input_nodes):
                return True
            if any(instances((node.args, node.kwargs), torch.Generator)):
                return True
        return any(not is_operator(node.target) or is_foreign(node.target) for node in self.facts.unknown)

    @cached_property
    def random_devices(self) -> set[torch.device]:
        """Those whose default generator it may advance."""
        for node in self.graph.nodes:
            if (
                NodeInfo(node).function
                or NodeInfo(node).draws
                or (is_operator(node.target) and is_random(node.target, node.args, node.kwargs))
            ):
                return {CPU, self.device}
        return set()

    @property
    def inputs(self) -> list[NodeInfo]:
        return list(map(NodeInfo, self.graph.find_nodes(op="placeholder")))

    @cached_property
    def new_leaves(self) -> list[int]:
        return [at for at, each in enumerate(self.inputs) if each.is_made_a_leaf]

    @cached_property
    def trained_bytes(self) -> int:
        """Of the weights that get a gradient."""
        weights = (each for each in self.inputs if each.requires_grad and each.is_leaf and each.state)
        return int(sum(each.tensor_meta.nbytes for each in weights)) if self.differentiable else 0

    @cached_property
    def adds_to_gradients(self) -> bool:
        return any(each.has_gradient for each in self.inputs)

    def with_overheads(self, graph_peak: int) -> int:
        return graph_peak

    @property
    def least_peak_bytes(self) -> int:
        return self.peak_bytes - self.facts.doubtful_bytes

    @cached_property
    def written_inputs(self) -> list[int]:
        written = {storage for known in self.facts.nodes.values() for storage in known.writes}
        return [at for at, node in enumerate(self.graph.find_nodes(op="placeholder")) if node in written]

    def writes_into_shared_memory(self, inputs: Sequence[torch.Tensor]) -> bool:
        """A plan takes its inputs to be apart, and may move a read of one past a write into another."""
        if not self.written_inputs:
            return False
        placeholders = self.graph.find_nodes(op="placeholder")
        users = Counter(
            storage_id(each) for each, node in zip(inputs, placeholders, strict=True) if node.users
        )
        return any(users[storage_id(inputs[at])] > 1 for at in self.written_inputs)


class Trace(Analysed):
    @interruptible
    def __init__(
        self, call: Call, device: torch.device | None = None, capture: Capture | None = None
    ) -> None:
        self.capture = capture or capture_of(call)
        super().__init__(self.capture.graph, device)
        self.peak_bytes = self.with_overheads(self.peak_bytes)
        self.doubts = doubts_about(self.capture.gap, self.facts.unknown)
        self.unverified = [each.text for each in self.doubts]
        self.plan: tuple[int | None, FittedGraph] | None = None
        """The latest plan, and the budget that it was made for."""
        self.unplannable_bytes = 0
        """A budget that the call meets as it is, and that its fused or compiled form does not."""
        self.least_planned_bytes = 0
        """As `floor`, but "auto" does not give way to it."""
        self.seen_peak: int | None = None
        """For a call with a gap: what it would have needed as it is, when it last ran in parts."""

    def with_overheads(self, graph_peak: int) -> int:
        return max(graph_peak, self.capture.guard_bytes) + self.capture.constant_bytes

    def timeline(self, fitted: FittedGraph | None = None) -> Timeline:
        return self.around(Timeline.of_graph(self.facts) if fitted is None else Timeline.of_plan(fitted))

    def around(self, graph: Timeline) -> Timeline:
        """Guards are checked before the graph runs, and constants are alive throughout."""
        guards = Timeline().beside({Use.WORKSPACE: self.capture.guard_bytes})
        return guards.then(graph).beside({Use.ACTIVATIONS: self.capture.constant_bytes})

    @cached_property
    def result_bytes(self) -> int:
        storages = {self.facts.nodes[each].storage for each in self.graph.output_node().all_input_nodes}
        return sum(self.facts.nodes[each].allocated_bytes for each in storages)

    @cached_property
    def caller_bytes(self) -> int:
        """What a loop holds beside the call: the previous results and, if none is a loss, a loss of them."""
        results: Any = (output := self.graph.output_node()).args[0]
        sizes = [self.facts.nodes[each].value.numel for each in results if NodeInfo(each).requires_grad]
        # What the previous call stored in its arguments is among this one's inputs.
        cached = {self.facts.nodes[results[at]].storage for at in NodeInfo(output).cached}
        held = self.result_bytes - sum(self.facts.nodes[each].allocated_bytes for each in cached)
        return held * (1 + _FOR_AN_OUTER_LOSS * (min(sizes, default=0) > 1))

    def unverified_with(self, fitted: FittedGraph | None) -> list[str]:
        return [each.text for each in self.doubts_with(fitted)]

    def doubts_with(self, fitted: FittedGraph | None) -> list[Doubt]:
        if fitted is None and self.is_in_doubt:
            least, most = map(format_size, (self.least_peak_bytes, self.peak_bytes))
            text = f"as it is, the call needs between {least} and {most}, and no plan is sure to fit"
            advice = f"It runs unchanged. {CHECK}, or give it the larger of those two sizes."
            return [*self.doubts, Doubt("in doubt", text, advice)]
        if fitted is None or not fitted.unknown:
            return self.doubts
        added = (node for node in fitted.unknown if is_operator(node.target))
        return doubts_about(self.capture.gap, [*self.facts.unknown, *added])


class TraceCache:
    """Not safe to change from two threads, or while another reads it."""

    def __init__(self) -> None:
        self._traces: OrderedDict[Hashable, list[Trace]] = OrderedDict()

    def find(self, call: Call) -> tuple[Trace, list[torch.Tensor]] | None:
        key = key_of(call)
        for trace in self._traces.get(key, ()):
            if (inputs := trace.capture.bind(call)) is not None:
                self._traces.move_to_end(key)
                return trace, inputs
        return None

    def add(self, call: Call, trace: Trace) -> None:
        """Traces of a model that has changed are dropped, as they may hold on to what it let go of."""
        current = [t for t in self._traces.pop(key_of(call), ()) if t is not trace and t.capture.is_current()]
        self._traces[key_of(call)] = [trace, *current][:_MOST_BRANCHES]
        if len(self._traces) > _MOST_KEYS:
            self._traces.popitem(last=False)


def function_key(function: object) -> Hashable:
    """A bound method is a new object each time that it is looked up."""
    inner = getattr(function, "__dict__", {}).get("__wrapped__", function)
    return id(type(function)), id(getattr(inner, "__func__", inner)), id(getattr(inner, "__self__", None))


def key_of(call: Call) -> Hashable:
    return function_key(call.function), call.key
