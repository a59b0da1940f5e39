"""Makes hidden copies into nodes, and keeps the layouts that a rewrite must not change."""

from __future__ import annotations

from typing import Any

from torch import fx

from snugfit._graph.values import (
    TensorMetadata,
    instances,
    is_dense,
    memory_order,
    same_layout,
    substitute,
)
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten, written_storages
from snugfit_autochunk._passes.tidy import has_effect

_MAY_COPY = (aten.reshape.default, aten.contiguous.default)


def spell_out_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    """A copy that is a node can leave a loop or join one. It is also certain not to alias an input."""
    changed = False
    for node in list(graph.nodes):
        if node.target in _MAY_COPY and facts.nodes[node].storage is node:
            _copy_explicitly(node, facts)
            changed = True
        elif node.target in (aten.matmul.default, aten.bmm.default):
            changed |= _prepare_operands(node, facts)
    return changed


def keep_written_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    """A `reshape` that copies, where either side is written, must still copy if a rewrite changes strides."""
    written = written_storages(facts)
    copying = [node for node in graph.nodes if node.target in _MAY_COPY and facts.nodes[node].storage is node]
    pinned = [node for node in copying if {node, facts.nodes[node.all_input_nodes[0]].storage} & written]
    for node in pinned:
        _copy_explicitly(node, facts)
    return bool(pinned)


def _copy_explicitly(node: fx.Node, facts: GraphFacts) -> None:
    edit = Editor(node, facts)
    node.replace_all_uses_with(edit.reshape(edit.copy(node.all_input_nodes[0]), edit.value(node).shape))


def _prepare_operands(node: fx.Node, facts: GraphFacts) -> bool:
    edit = Editor(node, facts)
    operands: list[Any] = list(node.args)
    values = [edit.value(operand) for operand in operands]
    if min(value.ndim for value in values) < 3 or values[0].shape[:-2] != values[1].shape[:-2]:
        return False
    for at, value in enumerate(values):
        if not _is_stack_of_matrices(value):
            inner = sorted([value.ndim - 2, value.ndim - 1], key=lambda dim, value=value: -value.stride[dim])  # type: ignore[misc]
            operands[at] = edit.copy(operands[at], [*range(value.ndim - 2), *inner])
    changed, node.args = operands != list(node.args), tuple(operands)
    return changed


def _is_stack_of_matrices(value: TensorMetadata) -> bool:
    batch = [
        (size, step) for size, step in zip(value.shape[:-2], value.stride[:-2], strict=True) if size != 1
    ]
    merges = all(outer[1] == inner[0] * inner[1] for outer, inner in zip(batch, batch[1:], strict=False))
    return merges and (1 in value.stride[-2:] or 1 in value.shape[-2:])


class Layouts:
    """Remembers the strides that can be observed: of results, and of what effects read and write.

    Random operators draw in memory order, and strides decide whether a `reshape` shares a written storage.
    """

    def __init__(self, graph: fx.Graph, facts: GraphFacts) -> None:
        self._expected = {
            node: [
                (facts.nodes[each].value, facts.nodes[facts.nodes[each].storage].value)
                for each in _inputs(node)
            ]
            for node in graph.nodes
            if node.op == "output" or (node.op == "call_function" and has_effect(node))
        }

    def restore(self, graph: fx.Graph, facts: GraphFacts) -> bool:
        """Puts back the first layout that has changed, or all of the results'. Says whether any had."""
        for node in list(self._expected):
            expected = self._expected.pop(node)
            if self._restore_inputs(node, expected, facts):
                return True
        return False

    def _restore_inputs(self, node: fx.Node, expected: list[tuple[Any, Any]], facts: GraphFacts) -> bool:
        copies: dict[fx.Node, fx.Node] = {}
        for operand, (value, storage_value) in zip(_inputs(node), expected, strict=True):
            storage = facts.nodes[operand].storage
            if storage in facts.nodes[node].writes:
                if _differs(facts.nodes[storage].value, storage_value):
                    copy = Editor(storage.next, facts).copy(storage, memory_order(storage_value))
                    storage.replace_all_uses_with(copy, lambda user, copy=copy: user > copy)  # type: ignore[misc]
                    self._expected = {node: expected, **self._expected}
                    return True
            elif _differs(facts.nodes[operand].value, value) and operand not in copies:
                copies[operand] = Editor(node, facts).copy(operand, memory_order(value))
        node.args, node.kwargs = substitute(
            (node.args, dict(node.kwargs)), fx.Node, lambda n: copies.get(n, n)
        )
        return bool(copies)


def _inputs(node: fx.Node) -> list[fx.Node]:
    return list(instances((node.args, node.kwargs), fx.Node))


def _differs(now: Any, before: Any) -> bool:
    """A view with gaps or repeats is not rebuilt as such: only the order of its dimensions is kept."""
    if not isinstance(before, TensorMetadata) or now.shape != before.shape or same_layout(now, before):
        return False
    orders = [[dim for dim in memory_order(each) if each.shape[dim] > 1] for each in (now, before)]
    return is_dense(before) or (0 not in before.stride and orders[0] != orders[1])
