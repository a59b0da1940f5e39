"""A captured graph with its writes, grad modes and hooks turned into data flow, ready to differentiate."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import is_foreign, is_operator, is_random, written_arguments
from snugfit.internal.graphs import (
    CustomFunction,
    NodeInfo,
    as_copied,
    aten,
    out_of_place,
    place_of,
    takes_gradients,
    without_out,
)
from snugfit.internal.layouts import dense_like
from snugfit.internal.operators import instances, named_arguments, substitute
from snugfit.internal.sizes import in_numbers, only_numbers
from snugfit.plugin import Cost, GraphFacts, NodeFacts, OpCall, TensorMetadata
from snugfit_meta_prop._autodiff.epilogue import Epilogue
from snugfit_meta_prop._autodiff.functions import Purified, spell_out
from snugfit_meta_prop._autodiff.nodes import StepInfo
from snugfit_meta_prop._autodiff.opaque import FunctionRecording, Inside, Opaque, by_autograd, with_copies
from snugfit_meta_prop._autodiff.statistics import RUNNING_STATISTICS, updated_statistics
from snugfit_meta_prop._autodiff.versions import TrackingEmitter, Versions, is_inexact
from snugfit_meta_prop._calls.price import declared_cost, pricer

AnalyseBody = Callable[[fx.Graph], GraphFacts]

_OVERWRITES = {aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor}


@dataclass(frozen=True)
class Pure:
    graph: fx.Graph
    epilogue: fx.Graph
    written: list[int]
    outputs: list[fx.Node]
    """For each of the call's outputs: its node in `graph`."""
    returned: list[int]
    """The results that the call's outputs are made of. The others are only written into inputs."""
    obstacle: str | None


def purified(
    source: fx.Graph,
    facts: Mapping[fx.Node, NodeFacts],
    analyse: AnalyseBody,
    keeps: Container[Any] = (),
    spells: bool | None = False,
) -> Pure:
    """The operators in `keeps` go on making their own writes. Unless it `spells` them, the users' `Function`s
    stay calls of their own code, if they read Python state. With None, all do."""
    return _Purifier(source, facts, analyse, keeps, spells).run()


class _Purifier:
    def __init__(
        self,
        source: fx.Graph,
        facts: Mapping[fx.Node, NodeFacts],
        analyse: AnalyseBody,
        keeps: Container[Any],
        spells: bool | None,
    ) -> None:
        self._spells, self._by_name = spells, {node.name: node for node in source.nodes}
        self._part = cache(self._pure_part)
        self._source, self._facts, self._analyse, self._keeps = source, facts, analyse, keeps
        self._outputs = _returned(source.output_node(), facts)
        self._emit = TrackingEmitter(fx.Graph())
        self._versions = Versions(self._emit, facts)
        self._inputs: dict[fx.Node, fx.Node] = {}
        self._watchers: dict[fx.Node, list[tuple[Any, fx.Node]]] = defaultdict(list)
        self._hooks_on_inputs: list[fx.Node] = []
        self._obstacle: str | None = None
        self._statistics: set[fx.Node] = set()

    def run(self) -> Pure:
        positions = {node.name: at for at, node in enumerate(self._source.nodes)}
        for at, node in enumerate(self._source.nodes):
            info, stamp = NodeInfo(node), StepInfo()
            stamp.update(info.provenance())
            stamp.position, stamp.checkpoint, self._emit.stamp = at, info.checkpoint, stamp
            if info.is_input or (node.op == "placeholder" and self._facts[node].value is not None):
                self._input(node)
            elif node.op == "call_function":
                self._visit(node)
        for node, latest in self._versions.roots.items():
            if (until := NodeInfo(node).held_until) and until in positions:
                StepInfo(latest).held_to = positions[until]
        return self._finish()

    def _input(self, node: fx.Node) -> None:
        copy = self._versions.roots[node] = self._inputs[node] = self._emit.graph.placeholder(node.name)
        NodeInfo(copy).update(NodeInfo(node).shared())
        if NodeInfo(node).requires_grad:
            self._emit.tracked.add(copy)

    def _visit(self, node: fx.Node) -> None:
        known, versions, info = self._facts[node], self._versions, NodeInfo(node)
        if node.target is operator.getitem and not is_operator(node.all_input_nodes[0].target):
            item, function = versions.copy(node), NodeInfo(node.all_input_nodes[0]).function
            is_constant = function is not None and node.args[1] not in function.differentiable
            versions.roots[node] = self._emit.detached(item) if is_constant else item
        elif known.writes and known.call is not None and node.target not in self._keeps:
            self._write(node)
        elif node.target is operator.getitem:
            self._item(node)
        elif info.function is not None:
            if not self._spell(node, info.function):
                self._function(node, info.function)
        elif info.statement == "grad mode":
            pass  # Each node knows its own.
        elif info.statement is not None:
            self._statement(node, info.statement)
        elif known.call is not None:
            if known.storage is node and not any(
                self._facts[each].storage is not each for each in _items(node)
            ):
                versions.roots[node] = copy = versions.copy(node)
                if is_foreign(node.target) and declared_cost(in_numbers(known.call)) is not None:
                    NodeInfo(copy).repeatable = True
            else:
                versions.read(node)
        else:
            self._obstacle = f"{node.name} {place_of(node)} is no operator"

    def _item(self, node: fx.Node) -> None:
        if node not in self._versions.roots and self._facts[node].storage is node:
            self._versions.roots[node] = self._versions.copy(node)

    def _statement(self, node: fx.Node, kind: str) -> None:
        emit, versions = self._emit, self._versions
        if kind == "module hook":
            copy = versions.roots[node] = versions.copy(node)
            NodeInfo(copy).passes_through = NodeInfo(node).passes_through
            return
        tensor = node.all_input_nodes[0]
        value, outputs = versions.read(tensor), self._outputs
        if kind == "requires_grad":
            value = emit.one(aten.detach.default, value)
            versions.rename(tensor, value)
            NodeInfo(value).is_leaf = bool(node.args[1])
            emit.tracked.update([value] * bool(node.args[1]))
        if kind == "hook" and value.op == "placeholder":
            self._hooks_on_inputs.append(node)
        elif kind == "hook":
            self._watchers[value].append((node.target, node))
        elif tensor in outputs and value in emit.tracked and value.op != "placeholder":
            self._watchers[value].append((outputs.index(tensor), node))

    def _write(self, node: fx.Node) -> None:
        emit, versions, op = self._emit, self._versions, node.target
        targets = list(instances(written_arguments(op, node.args, node.kwargs), fx.Node))
        args, kwargs = versions.arguments(node)
        if op in _OVERWRITES and targets[0].target in (aten.slice.Tensor, aten.select.int):
            # Putting the part back into its base gives the old values their zero gradient.
            args = emit.detached(args[0]), *args[1:]
        if op in RUNNING_STATISTICS:
            result, values = updated_statistics(emit, op, named_arguments(op, args, kwargs))
            versions.roots[node] = result
            self._statistics.update(map(versions.root, targets))
        elif (value := self._as_new_value(node, targets, args, kwargs)) is not None:
            values = [value]
        else:
            values = self._on_copies(node, targets, args, kwargs)
        for target, value in zip(targets, values, strict=True):
            unseen = not NodeInfo(node).grad_enabled
            versions.write(target, emit.regarded_as(value, versions.read(target)) if unseen else value)

    def _as_new_value(self, node: fx.Node, targets: list[fx.Node], args: Any, kwargs: Any) -> fx.Node | None:
        if targets == [node.kwargs.get("out")]:
            return self._without_out(node.target, args, kwargs)
        return self._out_of_place(node.target, args, kwargs) if targets == [*node.args[:1]] else None

    def _out_of_place(self, op: Any, args: Any, kwargs: Any) -> fx.Node | None:
        emit = self._emit
        if op is aten.copy_.default:
            return self._copied(*args[:2])
        if op is aten.zero_.default:
            return emit.one(aten.fill.Scalar, args[0], 0)
        pure = out_of_place(OpCall(op, *substitute((args, kwargs), fx.Node, emit.value)))
        if pure is None or (args[0] in emit.tracked and not is_inexact(pure[1])):
            return None  # `x.gt_(0)` still has a gradient, and `x.gt(0)` has none.
        result = emit.one(pure[0], *args, **kwargs)
        NodeInfo(result).in_place = True
        return emit.cast(result, emit.value(args[0]).dtype)

    def _without_out(self, op: Any, args: Any, kwargs: Any) -> fx.Node | None:
        pure = without_out(OpCall(op, *substitute((args, kwargs), fx.Node, self._emit.value)))
        if pure is None or is_random(op, args, kwargs):
            return None
        return self._emit.one(pure.op, *args, **{name: kwargs[name] for name in pure.kwargs})

    def _copied(self, old: fx.Node, new: Any) -> fx.Node | None:
        emit, before = self._emit, self._emit.value(old)
        if (spread := as_copied(emit, new, before)) is None:
            return None
        if old not in emit.tracked:
            return emit.copy(spread)
        # What is overwritten gets a gradient of zeros, and an optimizer tells that from None.
        always = emit(aten.full.default, [], True, dtype=torch.bool, device=before.device)
        result = emit.one(aten.where.self, always, spread, old)
        NodeInfo(result).in_place = True
        return result

    def _on_copies(self, node: fx.Node, targets: list[fx.Node], args: Any, kwargs: Any) -> list[fx.Node]:
        emit, op, known = self._emit, node.target, self._facts[node]
        tensors = list(instances((node.args, node.kwargs), fx.Node))
        written = [tensors.index(each) for each in targets]
        own = [each for each in _items(node) or [node] if self._facts[each].storage is each]
        own = [each for each in own if isinstance(self._facts[each].value, TensorMetadata)]
        values = [
            *(self._facts[each].value for each in own),
            *(dense_like(self._facts[each].value) for each in targets),
        ]
        blanks, options = substitute((args, kwargs), fx.Node, lambda _: ...)
        name = op.overloadpacket.__name__.strip("_")  # type: ignore[union-attr]
        function = with_copies(op, blanks, options, written)
        target = Opaque(name, by_autograd(function), function, partial(_inside_operator, known.call))
        call = emit.add(target, tuple(instances((args, kwargs), fx.Node)), {}, name, tuple(values))
        NodeInfo(call).repeatable, NodeInfo(call).draws = not is_foreign(op), is_random(op, args, kwargs)
        results = emit.items(call, values)
        if (flags := emit.need_gradients(op, args, kwargs)) is not None:
            places: list[Any] = [0 if each is node else each.args[1] for each in own]
            kept = [*(flags[1][at] for at in places), *(flags[0][at] for at in written)]
            results = tuple(x if flag else emit.detached(x) for x, flag in zip(results, kept, strict=True))
        self._versions.roots.update(zip(own, results, strict=False))
        return list(results[len(own) :])

    def _spell(self, node: fx.Node, function: CustomFunction) -> bool:
        backward, versions = function.backward, self._versions
        if backward is None or not backward.is_pure or self._spells is None:
            return False
        if backward.is_current and not self._spells:
            return False
        tensors = versions.arguments(node)[0]
        made = spell_out(self._emit, function, tensors, lambda x: versions.read(self._by_name[x]), self._part)
        if made is not None:
            versions.roots[node] = made
        return made is not None

    def _pure_part(self, graph: fx.Graph) -> Purified | None:
        facts = self._analyse(graph).nodes
        pure, storages = purified(graph, facts, self._analyse), _returned(graph.output_node(), facts)
        found = Purified(pure.graph, pure.outputs, pure.written, [facts[each].storage for each in storages])
        return None if pure.obstacle else found

    def _function(self, node: fx.Node, function: CustomFunction) -> None:
        emit, versions, body = self._emit, self._versions, self._analyse(function.body)
        written_into = (each for known in body.nodes.values() for each in known.writes)
        changed = {each.target for each in written_into if each.op == "placeholder"}
        tensors: Any = node.args
        written = [at for at, each in enumerate(tensors) if each.name in changed]
        name = node.target.__name__  # type: ignore[union-attr]
        if changed - {each.name for each in tensors}:
            self._obstacle = f"{name} {place_of(node)} writes into a tensor that is not among its arguments"
        values = [
            *map(dense_like, NodeInfo(node).tensor_meta),
            *(dense_like(self._facts[tensors[at]].value) for at in written),
        ]
        recording = FunctionRecording(function.apply, function.apply.slots, written)
        target = Opaque(
            name,
            recording,
            recording.plainly,
            partial(_inside_function, function, self._analyse),
            by_users_code=True,
        )
        call = versions.roots[node] = emit.add(target, versions.arguments(node)[0], {}, name, tuple(values))
        operators = (each for each in body.nodes if is_operator(each.target))
        NodeInfo(call).repeatable = not body.unknown
        NodeInfo(call).draws = any(is_random(each.target, each.args, each.kwargs) for each in operators)
        for at, result in zip(
            written, emit.items(call, values)[-len(written) :] if written else (), strict=True
        ):
            old = versions.read(tensors[at])
            versions.write(
                tensors[at], result if at in function.dirty else emit.regarded_as(emit.detached(result), old)
            )

    def _finish(self) -> Pure:
        versions, outputs = self._versions, self._outputs
        epilogue = Epilogue(self._emit, versions, self._inputs, self._statistics)
        for node in self._hooks_on_inputs:
            epilogue.copy(node)
        written = [node for node, first in self._inputs.items() if versions.roots[node] is not first]
        for node in written:
            epilogue.write_back(node)
        sharers = Counter(map(versions.root, outputs))
        values = [versions.read(node) for node in outputs]
        for node, value in zip(outputs, values, strict=True):
            root = versions.root(node)
            if sharers[root] == 1 and root not in self._inputs:
                epilogue.take(node)
            elif node is not root and value in self._watchers and not versions.has_own_history(node):
                self._obstacle = (
                    f"an output {place_of(node)} has a hook and shares memory with another tensor"
                )
        epilogue.graph.output(tuple(map(epilogue.tensor, outputs)))
        NodeInfo(self._emit.graph.output(tuple(epilogue.results))).takes_gradients = takes_gradients(
            self._source
        )
        self._attach_watchers()
        returned = [at for at, node in enumerate(written) if node in sharers]
        returned += range(len(written), len(epilogue.results))
        places = list(map(list(self._inputs).index, written))
        return Pure(self._emit.graph, epilogue.graph, places, values, returned, self._obstacle)

    def _attach_watchers(self) -> None:
        """Every reader goes through them, the earlier ones too. Hooks run in order, then `.grad` is kept."""
        for value, watchers in self._watchers.items():
            for watcher, source in sorted(watchers, key=lambda each: isinstance(each[0], int)):
                users, stamp = list(value.users), StepInfo()
                stamp.update(NodeInfo(source).provenance())
                stamp.position, stamp.watcher, self._emit.stamp = StepInfo(value).position, watcher, stamp
                last = value
                while last.next.target is operator.getitem:
                    last = last.next
                with value.graph.inserting_after(last):
                    alias = self._emit.one(aten.alias.default, value)
                for user in users:
                    user.replace_input_with(value, alias)


def _inside_operator(call: Any) -> Inside:
    cost = pricer()(in_numbers(call))
    return Inside(cost, cost.temporary_bytes, cost.temporary_bytes)


def _inside_function(function: CustomFunction, analyse: AnalyseBody) -> Inside:
    with only_numbers():
        body = analyse(function.body)
        back = analyse(function.backward.adjoints[0].graph) if function.backward else None
    sizes = {node.name: known.allocated_bytes for node, known in body.nodes.items()}
    saved = sum(size for name, size in sizes.items() if name in function.saved)
    parts = (known for facts in (body, back or body) for known in facts.nodes.values())
    work = Cost(body.flops, body.peak_bytes, body.seconds, is_uneven=any(k.cost.is_uneven for k in parts))
    if back is None:
        return Inside(work, sum(sizes.values()), saved)
    gradients = {back.nodes[each].storage for each in next(reversed(list(back.nodes))).all_input_nodes}
    own = sum(back.nodes[each].allocated_bytes for each in gradients)
    return Inside(work, sum(sizes.values()), saved, back.peak_bytes - own)


def _returned(node: fx.Node, facts: Mapping[fx.Node, NodeFacts]) -> list[fx.Node]:
    """The tensors that go into the output, through any Python that builds a result of them."""
    return [
        tensor
        for each in instances(node.args, fx.Node)
        for tensor in ([each] if isinstance(facts[each].value, TensorMetadata) else _returned(each, facts))
    ]


def _items(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem]
