"""Makes hidden copies into nodes."""

from itertools import pairwise
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import Editor
from snugfit.plugin import GraphFacts, TensorMetadata

aten = torch.ops.aten

MAY_COPY = (aten.reshape.default, aten.contiguous.default)


def spell_out_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    """A copy that is a node can leave a loop or join one. It is also certain not to alias an input."""
    changed = False
    for node in list(graph.nodes):
        if node.target in MAY_COPY and facts.nodes[node].storage is node:
            copy_explicitly(node, facts)
            changed = True
        elif node.target in (aten.matmul.default, aten.bmm.default):
            changed |= _prepare_operands(node, facts)
        changed |= _resolve_operands(node, facts)
    return changed


def copy_explicitly(node: fx.Node, facts: GraphFacts) -> None:
    edit = Editor(node, facts)
    node.replace_all_uses_with(edit.reshape(edit.copy(node.all_input_nodes[0]), edit.value(node).shape))


def _resolve_operands(node: fx.Node, facts: GraphFacts) -> bool:
    """The copies that torch would make of conjugate and negative views."""
    known = facts.nodes[node]
    if known.call is None or known.writes or known.call.op.is_view or node.target is aten.clone.default:
        return False
    lazy = [each for each in node.all_input_nodes if each in facts.nodes and any(facts.nodes[each].lazy_bits)]
    for each in lazy:
        node.replace_input_with(each, Editor(node, facts)(aten.clone.default, each))
    return bool(lazy)


def _prepare_operands(node: fx.Node, facts: GraphFacts) -> bool:
    edit = Editor(node, facts)
    operands: list[Any] = list(node.args)
    values = [edit.value(operand) for operand in operands]
    if min(value.ndim for value in values) < 3 or values[0].shape[:-2] != values[1].shape[:-2]:
        return False
    for at, value in enumerate(values):
        if not _is_stack_of_matrices(value):
            *batch, rows, columns = range(value.ndim)
            inner = (rows, columns) if value.stride[rows] >= value.stride[columns] else (columns, rows)
            operands[at] = edit.copy(operands[at], [*batch, *inner])
    changed, node.args = operands != list(node.args), tuple(operands)
    return changed


def _is_stack_of_matrices(value: TensorMetadata) -> bool:
    batch = [
        (size, step) for size, step in zip(value.shape[:-2], value.stride[:-2], strict=True) if size != 1
    ]
    merges = all(outer[1] == inner[0] * inner[1] for outer, inner in pairwise(batch))
    return merges and (1 in value.stride[-2:] or 1 in value.shape[-2:])
