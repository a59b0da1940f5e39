"""A graph as the search sees it: operations that allocate or act, each reading through chains of views."""

import hashlib
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, cast

import torch
from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.effects import has_effect, is_operator, sibling
from snugfit.internal.graphs import NodeInfo, if_known, takes_gradients
from snugfit.internal.layouts import is_channels_last, is_dense, same_layout
from snugfit.internal.operators import instances
from snugfit.internal.ranks import is_collective
from snugfit.plugin import Axis, Cost, GraphFacts, NodeFacts, OpCall, TensorMetadata, axes_of
from snugfit_autochunk._graphs import PlanInfo, operator_of, written_storages

aten = torch.ops.aten

# Of the Python that starts a copy and waits for it, in launches of a kernel.
_TRANSFER_LAUNCHES = 8
# On a card, a shorter copy takes less time than the Python that starts it.
_LEAST_MOVED_BYTES = 1 << 21
CHEAP_FLOPS_PER_ELEMENT = 16
"""An operation that does more is taken for a product."""
_COMMUTES = {aten.add.Tensor, aten.mul.Tensor}
_ACTIVATIONS = {"gelu", "silu", "mish", "elu", "hardswish", "hardtanh", "leaky_relu"}
_ALSO_IN_PLACE = {*_ACTIVATIONS, "masked_fill", "tril", "triu"}


@dataclass(frozen=True, slots=True)
class Operand:
    levels: tuple[fx.Node, ...]
    """The node that is read, then what it is a view of, and so on down to one that is no simple view."""
    storage: fx.Node

    @property
    def node(self) -> fx.Node:
        return self.levels[0]


@dataclass(slots=True, eq=False)
class Operation:
    node: fx.Node
    facts: NodeFacts
    operands: tuple[Operand, ...]
    """One for each tensor argument, in order."""
    results: tuple[fx.Node, ...]
    """The node itself, or its `getitem`s."""
    kind: int
    """Equal for operations that differ only in which tensors they read."""
    is_barrier: bool
    """It writes, or aliases in a way that is not followed: no loop reaches across it."""
    has_effect: bool
    overwrites: tuple[int, ...]
    """The operands that it could overwrite with its result, were they dead."""


class Transfer(Operation):
    """The storage `node` leaves the device, once it has been copied to the host; or it comes back."""


def is_product(step: Operation) -> bool:
    return step.facts.cost.flops > CHEAP_FLOPS_PER_ELEMENT * getattr(step.facts.value, "numel", 0)


class Program:
    def __init__(self, graph: fx.Graph, facts: GraphFacts) -> None:
        self.graph, self.facts = graph, facts
        self.takes_gradients = takes_gradients(graph)
        self.written = written_storages(facts)
        self._ids: dict[Hashable, int] = {}
        self._axes: dict[tuple[OpCall | None, bool], Sequence[Axis]] = {}
        self._operands: dict[fx.Node, Operand] = {}
        self._transfers: dict[tuple[fx.Node, int], Transfer] = {}
        self._reshaped: set[fx.Node] = set()
        """Storages that a `reshape` copies. In a loop, a piece of another length may be viewed instead."""
        calls = (n for n in graph.nodes if n.op == "call_function" and n.target is not operator.getitem)
        self.operations = [self._operation(node) for node in calls if not self.is_derived(node)]
        self.outputs = [self.operand(node) for node in graph.output_node().all_input_nodes]

    @cached_property
    def outline(self) -> str:
        """Equal for programs in which the same orders are valid."""
        makers = {result: at for at, step in enumerate(self.operations) for result in step.results}
        steps = [
            (operator_of(step.node).__name__, *(makers.get(each.storage) for each in step.operands))
            for step in self.operations
        ]
        return hashlib.sha256(repr(steps).encode()).hexdigest()

    @cached_property
    def _results(self) -> list[fx.Node]:
        return [result for step in self.operations for result in step.results]

    def step_at(self, position: int) -> Operation:
        """Past the operations lie each result's transfers, to the host and back."""
        if position < len(self.operations):
            return self.operations[position]
        number, back = divmod(position - len(self.operations), 2)
        return self.transfer(self._results[number], back)

    def positions(self, steps: Sequence[Operation]) -> list[int]:
        places = self._places
        return [places[s.node] + len(s.results) if isinstance(s, Transfer) else places[s] for s in steps]

    @cached_property
    def _places(self) -> dict[Operation | fx.Node, int]:
        sends = {result: len(self.operations) + 2 * at for at, result in enumerate(self._results)}
        return {**{step: at for at, step in enumerate(self.operations)}, **sends}  # type: ignore[dict-item]

    @cached_property
    def _movable(self) -> set[fx.Node]:
        own, held = set[fx.Node](), set(self.written)
        for step in self.operations:
            tapes = [each for each in step.results if NodeInfo(each).is_tape]
            if step.facts.call is not None:
                own.update(filter(self.is_owned, step.results))
            elif tapes and not NodeInfo(tapes[0]).holds_operands:
                own.update(set(step.results) - set(tapes))
            elif NodeInfo(step.node).takes_from_host:
                continue
            elif tapes or NodeInfo(step.node).outcome is None:  # The caller or a hook may keep them.
                held.update(operand.storage for operand in step.operands)
        return own - held

    @cached_property
    def taken_from_host(self) -> set[fx.Node]:
        """The gradients that are handed over where they are."""
        steps = (step for step in self.operations if NodeInfo(step.node).takes_from_host)
        return {operand.storage for step in steps for operand in step.operands}

    def can_move(self, storage: fx.Node) -> bool:
        """Whether a copy of its bytes can take its place, so that its own memory is freed."""
        known, least = (
            self.facts.nodes[storage],
            _LEAST_MOVED_BYTES * hardware(self.facts.device).has_own_memory,
        )
        if known.allocated_bytes <= least or storage not in self._movable:
            return False
        return is_dense(known.value) and not any(known.lazy_bits)

    @cached_property
    def transfer_seconds(self) -> float:
        """What a copy costs the compute stream."""
        return _TRANSFER_LAUNCHES * hardware(self.facts.device).rates.launch_seconds

    def transfer(self, storage: fx.Node, back: int) -> Transfer:
        if (storage, back) not in self._transfers:
            cost = Cost(seconds=self.transfer_seconds)
            facts = NodeFacts(self.value(storage), None, storage, self.size(storage) * back, (), cost)
            operands, results = ((), (storage,)) if back else ((self.operand(storage),), ())
            kind = self.number((Transfer, back, self.size(storage)))
            self._transfers[storage, back] = Transfer(
                storage, facts, operands, results, kind, True, False, ()
            )
        return self._transfers[storage, back]

    def value(self, node: fx.Node) -> Any:
        return self.facts.nodes[node].value

    def size(self, storage: fx.Node) -> int:
        return self.facts.nodes[storage].allocated_bytes

    def number(self, key: Hashable) -> int:
        return self._ids.setdefault(key, len(self._ids))

    def is_derived(self, node: fx.Node) -> bool:
        """A view of one tensor, or integer arithmetic. It costs nothing, and is made where it is needed."""
        known = self.facts.nodes[node]
        if node.op != "call_function" or known.call is None:
            return node.op == "call_function" and isinstance(known.value, int)
        is_view = known.storage is not node and len(known.call.inputs) == 1
        return is_view and not known.writes and not has_effect(node)

    def is_owned(self, storage: fx.Node) -> bool:
        """The graph made this memory, whatever the real strides turn out to be."""
        node = storage.all_input_nodes[0] if storage.target is operator.getitem else storage
        if PlanInfo(node).is_generated:
            return True
        maker = operator_of(node)
        return (
            is_operator(maker)
            and (maker.namespace in ("aten", "snugfit") or is_collective(maker))
            and not maker.is_view
        )

    def axes(self, node: fx.Node) -> Sequence[Axis]:
        call = self.facts.nodes[node].call
        symbolic = any(isinstance(self.value(each), int) for each in node.all_input_nodes)
        if (call, symbolic) not in self._axes:
            # An enclosing loop's index among the arguments would be frozen by a rule that rewrites them.
            axes = axes_of(call) if call else ()
            self._axes[call, symbolic] = [
                a for a in axes if not symbolic or (a.apply is None and a.halo is None)
            ]
        return self._axes[call, symbolic]

    def passes_loops(self, step: Operation) -> bool:
        """Whether it is cheap, and can be looped along every dimension of its result and no other axis."""
        if step.is_barrier or not isinstance(value := step.facts.value, TensorMetadata):
            return False
        axes = self.axes(step.node)
        dims = {axis.output.dim for axis in axes if axis.output and axis.halo is None}
        is_open = all(size == 1 or dim in dims for dim, size in enumerate(value.shape))
        return is_open and all(axis.output for axis in axes) and not is_product(step)

    def tensors_of(self, node: fx.Node) -> list[fx.Node]:
        found = instances((node.args, node.kwargs), fx.Node)
        return [each for each in found if isinstance(self.value(each), TensorMetadata)]

    def operand(self, node: fx.Node) -> Operand:
        if node not in self._operands:
            below = self.operand(self.tensors_of(node)[0]).levels if self.is_derived(node) else ()
            self._operands[node] = Operand((node, *below), self.facts.nodes[node].storage)
        return self._operands[node]

    def _operation(self, node: fx.Node) -> Operation:
        known = self.facts.nodes[node]
        operands = tuple(self.operand(each) for each in self.tensors_of(node))
        several = isinstance(known.value, list | tuple) and not isinstance(known.value, TensorMetadata)
        results = tuple(each for each in node.users if self.value(each) is not None) if several else (node,)
        aliases = {self.facts.nodes[each].storage for each in results} - set(results)
        if not known.writes:
            self.written |= aliases
        if is_operator(node.target) and operator_of(node).is_view:
            self._reshaped.update(each.storage for each in operands)
        barrier = bool(known.writes or aliases) or known.call is None
        chains = tuple(tuple(self._call_key(level) for level in each.levels[:-1]) for each in operands)
        plain = tuple(each.levels[-1] is each.storage for each in operands)
        items = tuple(cast(int, each.args[1]) for each in results) if several else ()
        kind = self.number((self._call_key(node), chains, plain, items, barrier))
        overwrites = tuple(at for at in self._overwritable(node) if self._may_overwrite(node, operands, at))
        return Operation(node, known, operands, results, kind, barrier, has_effect(node), overwrites)

    def _call_key(self, node: fx.Node) -> Hashable:
        reads_index = len(node.all_input_nodes) > len(set(self.tensors_of(node)))
        return self.facts.nodes[node].call or NodeInfo(node).kind or node, reads_index

    def _overwritable(self, node: fx.Node) -> tuple[int, ...]:
        has_form = is_operator(node.target) and in_place_form(node.target) is not None
        call = self.facts.nodes[node].call
        if call is None or not has_form or not isinstance(node.args[0], fx.Node):
            return ()
        swaps = node.target in _COMMUTES and not node.kwargs and len(self.tensors_of(node)) == 2
        if swaps:
            return (0, 1)
        return (0,) if same_layout(call.inputs[0], self.value(node)) and _runs_in_place(call) else ()

    def _may_overwrite(self, node: fx.Node, operands: tuple[Operand, ...], at: int) -> bool:
        target = operands[at]
        alone = all(each.storage is not target.storage or each.node is target.node for each in operands)
        return alone and self.may_hold(target.node, node)

    def may_hold(self, view: fx.Node, result: fx.Node) -> bool:
        """Whether `view` could take that result's place, were it dead."""
        is_certain = self.facts.nodes[view].storage not in self._reshaped
        return is_certain and self.covers(view) and _reads_alike(self.value(view), self.value(result))

    def covers(self, view: fx.Node) -> bool:
        """Whether `view` is all of a storage that the graph owns, each element once and as it is."""
        value, storage = self.value(view), self.facts.nodes[view].storage
        if any(self.facts.nodes[view].lazy_bits):
            return False
        return self.is_owned(storage) and is_dense(value) and value.nbytes == self.value(storage).nbytes


def _reads_alike(a: TensorMetadata, b: TensorMetadata) -> bool:
    """Attention and convolutions choose a kernel by the strides of dimensions of length 1, too."""
    return same_layout(a, b) and a.stride[-1:] == b.stride[-1:] and is_channels_last(a) == is_channels_last(b)


@lru_cache(maxsize=1 << 12)
def _runs_in_place(call: OpCall) -> bool:
    return if_known(OpCall(in_place_form(call.op), call.args, call.kwargs)) is not None


@cache
def in_place_form(op: Any) -> Any:
    name = op.overloadpacket.__name__
    elementwise = torch.Tag.pointwise in op.tags or name in _ALSO_IN_PLACE
    return sibling(op, f"{name}_") if elementwise and not op._schema.is_mutable else None
