"""Keeps the strides that can be observed, whatever the rewrites do to the others.

Strides show in a result, in the order of a random operator's numbers, and in whether a `reshape` shares
memory with its source, which a write or a second result reveals.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import has_effect, is_foreign, is_operator
from snugfit.internal.graphs import Editor, give_gradient, give_results
from snugfit.internal.layouts import is_dense, memory_order, same_layout
from snugfit.internal.operators import instances, operators, substitute
from snugfit.plugin import GraphFacts, TensorMetadata
from snugfit_autochunk._graphs import PlanInfo, written_storages
from snugfit_autochunk._rewrite.copies import MAY_COPY, copy_explicitly

aten = torch.ops.aten

_READS_STRIDES = operators("as_strided.default view.default view.dtype view_as_complex.default")


def keep_observed_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    """A `reshape` that copies must still copy under other strides, if either side of it is observed."""
    results = _result_storages(graph, facts)
    observed = _observed_storages(graph, facts) | set(results if len(results) > 1 else ())
    copying = [node for node in graph.nodes if node.target in MAY_COPY and facts.nodes[node].storage is node]
    kept = [node for node in copying if {node, facts.nodes[node.all_input_nodes[0]].storage} & observed]
    for node in kept:
        copy_explicitly(node, facts)
    return bool(kept)


def pin_observed_storages(graph: fx.Graph, facts: GraphFacts) -> bool:
    """Their users read them through a pin: an alias that no rewrite replaces or moves anything across."""
    storages = [node for node in _observed_storages(graph, facts) if node.op != "placeholder"]
    for storage in sorted(storages):
        users = list(storage.users)
        pin = Editor(storage.next, facts)(aten.alias.default, storage)
        PlanInfo(pin).is_pin = True
        for user in users:
            user.replace_input_with(storage, pin)
    return bool(storages)


def remove_pins(graph: fx.Graph, facts: GraphFacts) -> bool:
    pins = [node for node in graph.nodes if PlanInfo(node).is_pin]
    for pin in pins:
        pin.replace_all_uses_with(pin.all_input_nodes[0])
    return bool(pins)


def _result_storages(graph: fx.Graph, facts: GraphFacts) -> Counter[fx.Node]:
    return Counter(facts.nodes[node].storage for node in graph.output_node().all_input_nodes)


def _observed_storages(graph: fx.Graph, facts: GraphFacts) -> set[fx.Node]:
    read = (node.all_input_nodes[0] for node in graph.nodes if node.target in _READS_STRIDES)
    shared = (storage for storage, count in _result_storages(graph, facts).items() if count > 1)
    found = {*written_storages(facts), *shared, *(facts.nodes[node].storage for node in read)}
    return {node for node in found if isinstance(facts.nodes[node].value, TensorMetadata)}


class Layouts:
    """Remembers the strides that pins, effects, foreign code and the graph's output are given."""

    def __init__(self, graph: fx.Graph, facts: GraphFacts) -> None:
        self._expected = {
            node: [facts.nodes[each].value for each in _inputs(node)]
            for node in graph.nodes
            if node.op == "output" or PlanInfo(node).is_pin or _may_depend_on_strides(node)
        }
        self._given: dict[fx.Node, fx.Node] = {}

    def restore(self, facts: GraphFacts) -> bool:
        """Copies the inputs of the first such node whose strides have changed. Says whether there was one."""
        return any(self._restore(node, self._expected.pop(node), facts) for node in list(self._expected))

    def _restore(self, node: fx.Node, expected: list[Any], facts: GraphFacts) -> bool:
        """A training step's output names the very tensors that it has given to autograd."""
        if node not in facts.nodes:
            return False
        copies = {x: self._given[x] for x in _inputs(node) if node.op == "output" and x in self._given}
        for operand, value in zip(_inputs(node), expected, strict=True):
            known = facts.nodes[operand]
            is_written = known.storage in facts.nodes[node].writes
            if not is_written and operand not in copies and _differs(known.value, value):
                copies[operand] = Editor(node, facts).copy(operand, memory_order(value))
        if node.target in (give_gradient, give_results):
            self._given |= copies
        node.args, node.kwargs = substitute(
            (node.args, dict(node.kwargs)), fx.Node, lambda n: copies.get(n, n)
        )
        return bool(copies)


def _may_depend_on_strides(node: fx.Node) -> bool:
    """As another library's code may, even if it has no effect."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return not is_operator(node.target) or is_foreign(node.target) or has_effect(node)


def _inputs(node: fx.Node) -> list[fx.Node]:
    return list(instances((node.args, node.kwargs), fx.Node))


def _differs(now: Any, before: Any) -> bool:
    """A view with gaps or repeats is not rebuilt as such: only the order of its dimensions is kept."""
    if not isinstance(before, TensorMetadata) or now.shape != before.shape or same_layout(now, before):
        return False
    orders = [[dim for dim in memory_order(each) if each.shape[dim] > 1] for each in (now, before)]
    return is_dense(before) or (0 not in before.stride and orders[0] != orders[1])
