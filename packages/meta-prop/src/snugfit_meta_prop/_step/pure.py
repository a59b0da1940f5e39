"""A captured graph with its writes, grad modes and hooks turned into data flow, ready to differentiate."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from snugfit._graph.effects import is_foreign, is_operator, is_random, sibling, written_arguments
from snugfit._graph.emitter import aten, if_known, provenance
from snugfit._graph.facts import place_of
from snugfit._graph.values import dense_like, instances, named_arguments, substitute
from snugfit.plugin import Cost, GraphFacts, NodeFacts, OpCall, TensorMetadata
from snugfit_meta_prop._step.epilogue import Epilogue
from snugfit_meta_prop._step.opaque import CustomFunction, by_autograd, with_copies
from snugfit_meta_prop._step.statistics import RUNNING_STATISTICS, updated_statistics
from snugfit_meta_prop._step.versions import TrackingEmitter, Versions, is_inexact, opaque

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
    source: fx.Graph, facts: Mapping[fx.Node, NodeFacts], analyse: AnalyseBody, keeps: Container[Any] = ()
) -> Pure:
    """A node's `meta["position"]` is that of its source, and `meta["held_to"]` how long Python held it.

    The operators in `keeps` go on making their own writes.
    """
    return _Purifier(source, facts, analyse, keeps).run()


class _Purifier:
    def __init__(
        self,
        source: fx.Graph,
        facts: Mapping[fx.Node, NodeFacts],
        analyse: AnalyseBody,
        keeps: Container[Any],
    ) -> None:
        self._source, self._facts, self._analyse, self._keeps = source, facts, analyse, keeps
        self._outputs = _returned(source.output_node(), facts)
        self._emit = TrackingEmitter(fx.Graph())
        self._versions = Versions(self._emit, facts)
        self._inputs: dict[fx.Node, fx.Node] = {}
        self._watchers: dict[fx.Node, list[dict[str, Any]]] = defaultdict(list)
        self._hooks_on_inputs: list[fx.Node] = []
        self._obstacle: str | None = None
        self._statistics: set[fx.Node] = set()

    def run(self) -> Pure:
        positions = {node.name: at for at, node in enumerate(self._source.nodes)}
        for at, node in enumerate(self._source.nodes):
            self._emit.meta = {**provenance(node), "position": at, "checkpoint": node.meta.get("checkpoint")}
            # In a graph from `symbolic_trace`, inputs are attributes, or are taken out of the arguments.
            if "state" in node.meta or (node.op == "placeholder" and self._facts[node].value is not None):
                self._input(node)
            elif node.op == "call_function":
                self._visit(node)
        for node, latest in self._versions.roots.items():
            if node.meta.get("held_until") in positions:
                latest.meta["held_to"] = positions[node.meta["held_until"]]
        return self._finish()

    def _input(self, node: fx.Node) -> None:
        copy = self._versions.roots[node] = self._inputs[node] = self._emit.graph.placeholder(node.name)
        copy.meta.update({key: value for key, value in node.meta.items() if key != "storage_writes"})
        if node.meta.get("requires_grad"):
            self._emit.tracked.add(copy)

    def _visit(self, node: fx.Node) -> None:
        known, versions = self._facts[node], self._versions
        if node.target is operator.getitem and not is_operator(node.all_input_nodes[0].target):
            versions.roots[node] = versions.copy(node)
        elif known.writes and known.call is not None and node.target not in self._keeps:
            self._write(node)
        elif node.target is operator.getitem:
            self._item(node)
        elif "body" in node.meta:
            self._function(node)
        elif node.meta.get("autograd") == "grad mode":
            pass  # Each node knows its own.
        elif "autograd" in node.meta:
            self._statement(node, node.meta["autograd"])
        elif known.call is not None:
            if known.storage is node and not any(
                self._facts[each].storage is not each for each in _items(node)
            ):
                versions.roots[node] = versions.copy(node)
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
            copy.meta.update(
                {key: node.meta[key] for key in ("autograd", "passes_through") if key in node.meta}
            )
            return
        tensor = node.all_input_nodes[0]
        value, outputs = versions.read(tensor), self._outputs
        if kind == "requires_grad":
            value = emit.one(aten.detach.default, value)
            versions.rename(tensor, value)
            value.meta["is_leaf"] = node.args[1]
            emit.tracked.update([value] * bool(node.args[1]))
        if kind == "hook" and value.op == "placeholder":
            self._hooks_on_inputs.append(node)
        elif kind == "hook":
            self._watchers[value].append({"register": node.target, **provenance(node)})
        elif tensor in outputs and value in emit.tracked and value.op != "placeholder":
            self._watchers[value].append({"retained_as": outputs.index(tensor)})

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
        elif targets == [node.args[0]] and (value := self._out_of_place(op, args, kwargs)) is not None:
            values = [value]
        else:
            values = self._on_copies(node, targets, args, kwargs)
        for target, value in zip(targets, values, strict=True):
            unseen = not node.meta.get("grad_enabled", True)
            versions.write(target, emit.regarded_as(value, versions.read(target)) if unseen else value)

    def _out_of_place(self, op: Any, args: Any, kwargs: Any) -> fx.Node | None:
        emit, name = self._emit, op.overloadpacket.__name__
        before = emit.value(args[0])
        if op is aten.copy_.default:
            return self._copied(*args[:2])
        if op is aten.zero_.default:
            return emit.one(aten.fill.Scalar, args[0], 0)
        pure = sibling(op, name[:-1])
        if pure is None or not name.endswith("_") or is_random(op, args, kwargs):
            return None
        found = if_known(OpCall(pure, *substitute((args, kwargs), fx.Node, emit.value)))
        if found is None or found.aliases != (None,) or found.output.shape != before.shape:
            return None
        if args[0] in emit.tracked and not is_inexact(found.output):
            return None  # `x.gt_(0)` still has a gradient, and `x.gt(0)` has none.
        result = emit.one(pure, *args, **kwargs)
        result.meta["in_place"] = True
        return emit.cast(result, before.dtype)

    def _copied(self, old: fx.Node, new: Any) -> fx.Node | None:
        """`aten.copy` would clone the whole storage of a view."""
        emit, before = self._emit, self._emit.value(old)
        if not isinstance(new, fx.Node):
            return None
        if emit.value(new).device != before.device or emit.value(new).ndim > before.ndim:
            return None
        spread = emit(aten.expand.default, emit.cast(new, before.dtype), list(before.shape))
        if old not in emit.tracked:
            return emit.copy(spread)
        # What is overwritten gets a gradient of zeros, and an optimizer tells that from None.
        always = emit(aten.full.default, [], True, dtype=torch.bool, device=before.device)
        result = emit.one(aten.where.self, always, spread, old)
        result.meta["in_place"] = True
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
        call = emit.add(opaque, tuple(instances((args, kwargs), fx.Node)), {}, name, tuple(values))
        call.meta.update(recording=by_autograd(with_copies(op, blanks, options, written)), name=name)
        call.meta.update(repeatable=not is_foreign(op), draws=is_random(op, args, kwargs), work=known.cost)
        call.meta["inner_bytes"] = known.cost.temporary_bytes
        results = emit.items(call, values)
        if (flags := emit.need_gradients(op, args, kwargs)) is not None:
            places: list[Any] = [0 if each is node else each.args[1] for each in own]
            kept = [*(flags[1][at] for at in places), *(flags[0][at] for at in written)]
            results = tuple(x if flag else emit.detached(x) for x, flag in zip(results, kept, strict=True))
        self._versions.roots.update(zip(own, results, strict=False))
        return list(results[len(own) :])

    def _function(self, node: fx.Node) -> None:
        emit, versions, body = self._emit, self._versions, self._analyse(node.meta["body"])
        changed = {each.meta.get("outer") for known in body.nodes.values() for each in known.writes} - {None}
        tensors: Any = node.args
        written = [at for at, each in enumerate(tensors) if each.name in changed]
        name = node.target.__name__  # type: ignore[union-attr]
        if changed - {each.name for each in tensors}:
            self._obstacle = f"{name} {place_of(node)} writes into a tensor that is not among its arguments"
        values = [
            *map(dense_like, node.meta["tensor_meta"]),
            *(dense_like(self._facts[tensors[at]].value) for at in written),
        ]
        call = versions.roots[node] = emit.add(opaque, versions.arguments(node)[0], {}, name, tuple(values))
        operators = [each for each in body.nodes if is_operator(each.target)]
        call.meta.update(
            recording=CustomFunction(node.meta["apply"], node.meta["slots"], written),
            name=name,
            by_users_code=True,
            repeatable=not body.unknown,
            draws=any(is_random(each.target, each.args, each.kwargs) for each in operators),
            work=Cost(body.flops, body.peak_bytes, body.seconds),
            inner_bytes=sum(known.allocated_bytes for known in body.nodes.values()),
        )
        if "adjoint" in node.meta:
            call.meta["spelled"] = node.meta["body"], node.meta["adjoint"]
        saves = (known for each, known in body.nodes.items() if each.name in node.meta["saves"])
        call.meta["saved_bytes"] = sum(known.allocated_bytes for known in saves)
        if "both_passes" in node.meta:
            call.meta["both_passes_bytes"] = self._analyse(node.meta["both_passes"]).peak_bytes
        for at, result in zip(
            written, emit.items(call, values)[-len(written) :] if written else (), strict=True
        ):
            versions.write(tensors[at], result)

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
        self._emit.graph.output(tuple(epilogue.results))
        self._attach_watchers()
        returned = [at for at, node in enumerate(written) if node in sharers]
        returned += range(len(written), len(epilogue.results))
        places = list(map(list(self._inputs).index, written))
        return Pure(self._emit.graph, epilogue.graph, places, values, returned, self._obstacle)

    def _attach_watchers(self) -> None:
        """Every reader goes through them, the earlier ones too. Hooks run in order, then `.grad` is kept."""
        for value, watchers in self._watchers.items():
            for watcher in sorted(watchers, key=lambda each: "retained_as" in each):
                users, self._emit.meta = list(value.users), {"position": value.meta["position"], **watcher}
                last = value
                while last.next.target is operator.getitem:
                    last = last.next
                with value.graph.inserting_after(last):
                    alias = self._emit.one(aten.alias.default, value)
                for user in users:
                    user.replace_input_with(value, alias)


def _returned(node: fx.Node, facts: Mapping[fx.Node, NodeFacts]) -> list[fx.Node]:
    """The tensors that go into the output, through any Python that builds a result of them."""
    return [
        tensor
        for each in instances(node.args, fx.Node)
        for tensor in ([each] if isinstance(facts[each].value, TensorMetadata) else _returned(each, facts))
    ]


def _items(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem]
