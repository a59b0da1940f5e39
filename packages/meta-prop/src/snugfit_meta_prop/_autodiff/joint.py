"""Reverse-mode differentiation of a graph that writes into nothing: its operators, then their derivatives."""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import is_operator, is_random, prune
from snugfit.internal.graphs import (
    Emitter,
    NodeInfo,
    Outcome,
    aten,
    give_gradient,
    give_results,
    takes_gradients,
)
from snugfit.internal.layouts import dense_like, memory_order, same_layout
from snugfit.internal.operators import COPIES_STORAGE, freeze, infer, instances, substitute
from snugfit.internal.ranks import is_collective
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import Cost, OpCall, TensorMetadata
from snugfit_meta_prop._autodiff import unmirrored
from snugfit_meta_prop._autodiff.functions import pulled_back, with_derivative
from snugfit_meta_prop._autodiff.nodes import StepInfo
from snugfit_meta_prop._autodiff.tapes import Tapes, describe
from snugfit_meta_prop._autodiff.versions import carries_gradient, is_inexact, with_gradient_of
from snugfit_meta_prop._calls.derivative import linearise
from snugfit_meta_prop._derivatives.traced import gives_views
from snugfit_meta_prop._ops.shapes import added
from snugfit_meta_prop._tables.derivatives import Form, Linearised, Site
from snugfit_meta_prop._tables.operators import REDUCTIONS, is_pointwise

_WHOLE_VIEWS = (aten.reshape.default, aten.permute.default)
_PASSING = (with_derivative, operator.getitem, aten.constant_pad_nd.default)

# An operator whose result is this many times its inputs is cheaper to delay than to hold.
_SPREADS = 4


def still_held(*tensors: Any) -> None:
    """A node's target in autograd's own graph: Python or autograd keeps these alive until here."""


class _SharingEmitter(Emitter):
    """Within one of the model's calls, an operator that has already been added is not added again."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.made: dict[Hashable, Any] = {}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op in COPIES_STORAGE and _is_part(args[0]):
            args = self(aten.clone.default, args[0]), *args[1:]
        key = op, freeze((args, kwargs))
        if key not in self.made or is_random(op, args, kwargs):
            self.made[key] = super().__call__(op, *args, **kwargs)
        return self.made[key]


def tracked_nodes(forward: fx.Graph) -> set[fx.Node]:
    """Those that require a gradient."""
    tracked = {node for node in forward.find_nodes(op="placeholder") if NodeInfo(node).requires_grad}
    for node in forward.nodes:
        if node.op == "call_function" and carries_gradient(node, tracked):
            tracked.add(node)
    return tracked


def joint_graph(
    forward: fx.Graph, device: torch.device, roots: Sequence[int], form: Form, early: bool = False
) -> fx.Graph:
    return _Joint(forward, device, form).build(roots, early)


class _Joint:
    def __init__(self, forward: fx.Graph, device: torch.device, form: Form) -> None:
        self._forward, self._form, self._tracked = forward, form, tracked_nodes(forward)
        self._emit = _SharingEmitter(fx.Graph())
        self._tapes = Tapes(self._emit, device, form is Form.EAGER)
        self._inputs = list(forward.find_nodes(op="placeholder"))
        self._values: dict[fx.Node, Any] = {}
        self._pull_backs: dict[fx.Node, tuple[list[fx.Node], Linearised]] = {}
        self._gradients: dict[fx.Node, fx.Node] = {}
        self._staying: list[fx.Node] = []
        self._losses: list[fx.Node] = []
        """With their cotangents, which `backward` holds until it returns."""
        self._static = {node for node in self._inputs if NodeInfo(node).is_parameter}
        """What depends on the weights alone, as their casts do."""
        self._position = -1
        self._parts: dict[fx.Node, list[fx.Node]] = {}
        """What each node's forward pass was spelled out as."""

    def build(self, roots: Sequence[int], early: bool) -> fx.Graph:
        emit, nodes = self._emit, list(self._forward.nodes)
        checkpoints = _checkpoints(nodes) if self._form is Form.EAGER else {}
        if checkpoints:  # Each keeps the state of the CPU's generator, and a rerun sets one aside.
            size = (len(checkpoints) + 1) * torch.default_generator.get_state().nbytes
            states = emit(aten.empty.memory_format, [size], dtype=torch.uint8, device=torch.device("cpu"))
        self._run_all(nodes, range(len(nodes) - 1))
        results: Any = nodes[-1].args[0]
        self._staying += [self._values[each] for each in results]
        self._take_cotangents([results[at] for at in roots], early)
        first_reader = {source: node for node in reversed(nodes) for source in node.all_input_nodes}
        holds: dict[int, list[fx.Node]] = {}
        for at, node in reversed(list(enumerate(nodes[:-1]))):
            if at in checkpoints:
                holds[checkpoints[at].start] = self._run_again(nodes, checkpoints[at])
            if node.op != "placeholder":
                self._enter(node, at, backward=True)
                self._pull_back(node)
                for source in node.all_input_nodes:
                    if source.op == "placeholder" and first_reader[source] is node:
                        self._hand_over(source)
                self._hold(holds.pop(at, ()))
        self._hold([*self._losses, *([states] if checkpoints else ())])
        NodeInfo(emit.graph.output(tuple(self._staying))).takes_gradients = takes_gradients(self._forward)
        prune(emit.graph)
        return emit.graph

    def _run_all(self, nodes: Sequence[fx.Node], positions: range) -> None:
        held: dict[int, list[fx.Node]] = defaultdict(list)
        for at in positions:
            self._enter(node := nodes[at], at)
            before = _last(self._emit.graph)
            self._values[node] = self._run(node)
            self._parts[node] = _after(before) if before else []
            if self._form is Form.EAGER:
                held[StepInfo(node).held_to] += instances(self._values[node], fx.Node)
                reached = StepInfo(nodes[at + 1]).position
                self._hold(
                    [each for to in list(held) if reached is None or to < reached for each in held.pop(to)]
                )

    def _run_again(self, nodes: Sequence[fx.Node], positions: range) -> list[fx.Node]:
        """As the model's own checkpoint does. Returns what that holds until its backward pass has ended."""
        inside = set(nodes[positions.start : positions.stop])
        self._run_all(nodes, positions)
        held = [self._values[each] for node in inside for each in node.all_input_nodes if each not in inside]
        if NodeInfo(nodes[positions.start]).checkpoint.is_reentrant:
            held += [
                (self._values[node], self._gradients[node]) for node in inside if node in self._gradients
            ]
        return list(instances(held, fx.Node))

    def _enter(self, node: fx.Node, at: int, backward: bool = False) -> None:
        position = StepInfo(node).position
        if position not in (None, self._position) or backward:
            self._emit.made.clear()
        self._position = self._position if position is None else position
        self._emit.stamp = stamp = NodeInfo(node).provenance()
        stamp.origin, stamp.backward, stamp.late = at, backward, backward and node in self._static

    def _hold(self, nodes: Sequence[fx.Node]) -> None:
        if nodes:
            self._emit.add(still_held, nodes, {}, "held", None)

    def _run(self, node: fx.Node) -> Any:
        emit, target = self._emit, node.target
        if node.op == "placeholder":
            copy = emit.graph.placeholder(node.name)
            NodeInfo(copy).update(NodeInfo(node))
            return copy
        sources: list[fx.Node] = list(instances((node.args, node.kwargs), fx.Node))
        if sources and self._static.issuperset(sources) and _is_light(target):
            self._static.add(node)
        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, self._values.__getitem__)
        wanted = tuple(each in self._tracked for each in sources)
        found = self._linearised(node, args, kwargs, wanted)
        if node in self._tracked and target is not operator.getitem:
            self._pull_backs[node] = sources, found
        return found.result

    def _linearised(self, node: fx.Node, args: Any, kwargs: Any, wanted: tuple[bool, ...]) -> Linearised:
        target = node.target
        if target is operator.getitem or target is aten.detach.default:
            return Linearised(args[0][args[1]] if args[1:] else args[0], lambda gradients: [None])
        if target is aten.alias.default:
            return self._tapes.watched(node, args[0], self._retain)
        if target is with_gradient_of:
            return Linearised((args[0],), lambda gradients: [None, gradients[0]])
        if (own := NodeInfo(node).own_backward) is not None:
            return Linearised(args, lambda given: pulled_back(self._emit, own, args, given, self._untracked))
        if not is_operator(target):
            return self._tapes.unknown(node, args, wanted)
        before = self._emit.stamp.repeatable
        self._emit.stamp.repeatable = before or NodeInfo(node).repeatable
        found = self._operator(node, args, kwargs, wanted)
        self._emit.stamp.repeatable = before
        return found

    def _untracked(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        wanted = tuple(False for _ in instances((args, kwargs), fx.Node))
        return self._linearised(node, args, kwargs, wanted).result

    def _operator(self, node: fx.Node, args: Any, kwargs: Any, wanted: tuple[bool, ...]) -> Linearised:
        emit, op = self._emit, node.target
        call = OpCall(op, *substitute((args, kwargs), fx.Node, emit.value))
        is_needed = node in self._tracked
        if not is_needed and self._form is Form.DIVIDED and is_random(op, args, kwargs):
            wanted = tuple(map(is_inexact, call.inputs))
        elif not is_needed:
            wanted = (False,) * len(wanted)
        site = Site(emit, call, args, kwargs, wanted, self._form, NodeInfo(node).in_place)
        if (any(wanted) or gives_views(call)) and (found := linearise(site)) is not None:
            return found
        return self._tapes.operator(site) if is_needed else Linearised(site.forward(), lambda _: ())

    def _take_cotangents(self, roots: list[fx.Node], early: bool) -> None:
        emit = self._emit
        emit.stamp.backward, emit.stamp.late = True, early
        values = [dense_like(emit.value(self._values[each])) for each in roots]
        if self._form is Form.EAGER:
            self._hold(self._off_the_path(roots))
        taken = () if early else tuple(values)
        turn = emit.add(give_results, self._staying, {}, "cotangents", taken)
        # A gradient that arrives with other strides is copied.
        size = self._tapes.size
        describe(turn, lambda: Outcome(taken, Cost(temporary_bytes=2 * sum(map(size, taken)))))
        emit.stamp.late = False
        ones = (emit(aten.full.default, list(v.shape), 1, dtype=v.dtype, device=v.device) for v in values)
        for root, gradient in zip(roots, ones if early else emit.items(turn, values), strict=True):
            NodeInfo(gradient).is_seed = True
            self._add(root, gradient)
            if self._form is Form.EAGER and emit.value(gradient).numel == 1:
                self._losses += [self._values[root], gradient]

    def _off_the_path(self, roots: list[fx.Node]) -> list[fx.Node]:
        """Autograd also saves for results that no gradient will reach."""
        reached = set(roots)
        for node in reversed(self._forward.nodes):
            if node in reached and node in self._tracked:
                reached.update(node.all_input_nodes)
        idle = (node for node in self._pull_backs if node not in reached)
        held = [(self._parts[node], [self._values[each] for each in node.all_input_nodes]) for node in idle]
        return list(instances(held, fx.Node))

    def _add(self, node: fx.Node, gradient: fx.Node) -> None:
        if node in self._gradients:
            late = self._emit.stamp.late
            self._emit.stamp.late = late or node in self._static
            before = _last(self._emit.graph)
            gradient = added(self._emit, self._gradients[node], gradient)
            self._in_doubt(_after(before))  # Autograd may add in place.
            self._emit.stamp.late = late
        self._gradients[node] = gradient

    def _pull_back(self, node: fx.Node) -> None:
        if self._form is Form.EAGER and NodeInfo(node).is_leaf and node in self._gradients:
            # Autograd keeps a leaf that the model makes, and its gradient, though nothing reads them.
            self._staying += [self._values[node], self._emit.copy(self._gradients[node])]
        if node not in self._pull_backs:
            return
        sources, linearised = self._pull_backs[node]
        result = self._values[node]
        if isinstance(result, fx.Node):
            given = [self._gradients.pop(node, None)]
        else:
            given = [None] * len(result)
            for item in (user for user in node.users if user in self._gradients):
                at: Any = item.args[1]
                given[at] = self._gradients.pop(item)
        if not any(given):
            return
        spare, before = self._beyond_the_traced_formula(node), _last(self._emit.graph)
        if self._form is Form.EAGER and StepInfo(node).through_view:
            # Autograd spreads a view's gradient over its base, and then copies that to undo the write.
            given = [each and self._emit.copy(self._emit.copy(each)) for each in given]
        found = list(zip(sources, linearised.pull_back(given), strict=True))
        if self._form is Form.EAGER:
            read = [n for each in _after(before) for n in each.all_input_nodes if not n > before]
            self._hold([*read, *linearised.saved, *spare])
            values = [NodeInfo(each).tensor_meta for each in sources]
            if NodeInfo(node).in_place:
                self._in_doubt([*self._parts[node], *_after(before)])  # Its result took its operand's place.
            elif unmirrored.may_take_less(node.target, values):
                self._in_doubt(_after(before))
        for source, gradient in found:
            if gradient is not None and source in self._tracked:
                if source in self._static:
                    _mark_late(gradient, before, [each for s, each in found if s not in self._static])
                self._add(source, gradient)

    def _in_doubt(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes if self._form is Form.EAGER else ():
            StepInfo(node).is_upper_bound = True

    def _beyond_the_traced_formula(self, node: fx.Node) -> list[fx.Node]:
        if self._form is not Form.EAGER or not is_operator(node.target):
            return []
        arguments = substitute(
            (node.args, dict(node.kwargs)), fx.Node, lambda each: NodeInfo(each).tensor_meta
        )
        if not (size := unmirrored.more_bytes(call := OpCall(node.target, *arguments))):
            return []
        spare = self._emit(aten.empty.memory_format, [size], dtype=torch.uint8, device=call.inputs[0].device)
        self._in_doubt([spare])
        return [spare]

    def _retain(self, output: int, gradient: fx.Node) -> None:
        self._staying.append(
            copy := self._emit.add(aten.clone.default, (gradient,), {}, "kept", _cloned(gradient))
        )
        self._give(~output, copy)

    def _hand_over(self, source: fx.Node) -> None:
        """`.grad` may become this very tensor, so it is laid out as its owner, in memory of its own."""
        if (gradient := self._gradients.pop(source, None)) is None:
            return
        emit, value = self._emit, dense_like(NodeInfo(source).tensor_meta)
        emit.stamp.late = True
        is_added = NodeInfo(source).has_gradient
        if not (_is_unshared(gradient, self._gradients) and same_layout(emit.value(gradient), value)):
            emit.made.clear()
            before, gradient = _last(emit.graph), emit.copy(gradient, memory_order(value))
            self._in_doubt(_after(before))  # It may have been laid out so from the start.
        self._give(self._inputs.index(source), gradient)
        self._staying += [gradient] * (not is_added)

    def _give(self, target: int, gradient: fx.Node) -> None:
        node = self._emit.add(give_gradient, (target, gradient), {}, "gradient", None)
        NodeInfo(node).late, NodeInfo(node).kind = True, give_gradient
        NodeInfo(node).takes_from_host = target >= 0 and NodeInfo(self._inputs[target]).is_fetched


def _cloned(node: fx.Node) -> TensorMetadata:
    return infer(OpCall(aten.clone.default, (NodeInfo(node).tensor_meta,))).output  # type: ignore[no-any-return]


def _is_part(node: fx.Node) -> bool:
    while node.target in _WHOLE_VIEWS:
        node = node.all_input_nodes[0]
    return getattr(node.target, "is_view", False)


def _last(graph: fx.Graph) -> Any:
    return next(iter(reversed(graph.nodes)), None)


def _checkpoints(nodes: Sequence[fx.Node]) -> dict[int, range]:
    """The positions that each of the model's own checkpoints covers, by the last of them."""
    places = defaultdict(list)
    for at, node in enumerate(nodes):
        if node.op == "call_function" and NodeInfo(node).checkpoint:
            places[NodeInfo(node).checkpoint].append(at)
    return {each[-1]: range(each[0], each[-1] + 1) for each in places.values()}


def _is_light(target: Any) -> bool:
    """A weight may be the data, as when an image is optimised, so only such work on it counts as its own."""
    if is_collective(target) or target in _PASSING:
        return True
    return is_operator(target) and (target.is_view or is_pointwise(target) or target in REDUCTIONS)


def _after(node: fx.Node) -> list[fx.Node]:
    found = []
    while (node := node.next).op != "root":
        found.append(node)
    return found


def _mark_late(gradient: fx.Node, before: fx.Node, others: Sequence[fx.Node | None]) -> None:
    """The casts and copies that finish a weight's gradient, after the operator that reduces to it.

    An operator that spreads a little over the whole weight, as an embedding's does, waits too. It then stands
    beside the sum of a tied weight's gradients, and a loop can add it in with no second table.
    """
    node = gradient
    while node > before and node not in others and all(NodeInfo(user).late for user in node.users):
        values = in_numbers([NodeInfo(each).tensor_meta for each in (node, *node.all_input_nodes)])
        own, *sizes = (getattr(each, "numel", math.inf) for each in values)
        if sizes != [own]:
            NodeInfo(node).late |= sum(sizes) * _SPREADS < own
            return
        NodeInfo(node).late, node = True, node.all_input_nodes[0]


def _is_unshared(gradient: fx.Node, pending: dict[fx.Node, fx.Node]) -> bool:
    """It is all of a storage that the backward pass made, and that nothing else reads."""
    node, readers, waiting = gradient, 0, set(pending.values())
    while NodeInfo(node).backward and node not in waiting:
        if sum(user.target is not still_held for user in node.users) > readers:
            return False
        if node.target not in _WHOLE_VIEWS:
            maker: Any = (node.all_input_nodes[0] if node.target is operator.getitem else node).target
            return not maker.is_view if is_operator(maker) else maker is not give_results
        node, readers = node.all_input_nodes[0], 1
    return False
