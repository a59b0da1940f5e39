"""Moves a slice above the work whose result it throws away, as when only the last token's logits are kept."""

from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import has_effect, is_operator, is_random
from snugfit.internal.graphs import Editor, value_of
from snugfit.internal.operators import named_arguments, substitute
from snugfit.internal.sizes import bounds
from snugfit.plugin import Along, GraphFacts, OpCall, Part, TensorMetadata, axes_of
from snugfit_autochunk._graphs import written_storages

aten = torch.ops.aten

_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default)


def push_slices_up(graph: fx.Graph, facts: GraphFacts) -> bool:
    written, changed = written_storages(facts), False
    waiting = [node for node in graph.nodes if node.target in (aten.slice.Tensor, aten.select.int)]
    while waiting:
        node = waiting.pop()
        producer: Any = node.args[0]
        storage = facts.nodes[producer].storage if producer in facts.nodes else None
        # A view of an input costs nothing, and must stay a view of it.
        if (
            storage is not None
            and storage not in written
            and storage.op != "placeholder"
            and not _feeds_random_operator(node)
        ):
            changed |= _push(node, producer, facts, waiting)
    return changed


def copy_diagonals(graph: fx.Graph, facts: GraphFacts) -> bool:
    """As a view, a diagonal would keep its whole matrix until its last reader."""
    written, changed = written_storages(facts), False
    for node in graph.find_nodes(op="call_function", target=aten.diagonal.default):
        storage = facts.nodes[node].storage
        readers = [each for each in node.users if torch.Tag.pointwise in getattr(each.target, "tags", ())]
        if (
            readers
            and storage not in written
            and storage.op != "placeholder"
            and not _feeds_random_operator(node)
        ):
            copy = Editor(node.next, facts)(aten.clone.default, node)
            changed |= bool(node.replace_all_uses_with(copy, readers.__contains__))
    return changed


def _feeds_random_operator(node: fx.Node) -> bool:
    """On CUDA a random operator draws differently for a tensor with gaps than for a dense one."""
    users = [user for user in node.users if is_operator(user.target)]
    return any(
        is_random(u.target, u.args, u.kwargs) or (u.target in _VIEWS and _feeds_random_operator(u))
        for u in users
    )


def _kept_range(node: fx.Node, source: TensorMetadata) -> tuple[int, int, int] | None:
    named = named_arguments(node.target, node.args, node.kwargs)
    dim = named["dim"] % source.ndim
    if node.target is aten.select.int:
        return dim, named["index"] % source.shape[dim], named["index"] % source.shape[dim] + 1
    start, stop, step = bounds(named["start"], named["end"], named["step"], source.shape[dim])
    return (dim, start, stop) if step == 1 and stop > start else None


def _push(node: fx.Node, producer: fx.Node, facts: GraphFacts, waiting: list[fx.Node]) -> bool:
    if len(producer.users) != 1 or not is_operator(producer.target) or has_effect(producer):
        return False
    edit = Editor(producer, facts)
    source = edit.value(producer)
    kept = _kept_range(node, source)
    if kept is None or 2 * (kept[2] - kept[1]) > source.shape[kept[0]]:
        return False
    dim, start, stop = kept
    call = OpCall(producer.target, *substitute((producer.args, producer.kwargs), fx.Node, edit.value))
    axis = next((a for a in axes_of(call) if a.output == Along(dim) and a.halo is None), None)
    if axis is None or any(place is not None and place.outer != 1 for place in axis.inputs):
        return False
    places = iter(axis.inputs)

    def piece(operand: fx.Node) -> fx.Node:
        if (place := next(places)) is None:
            return operand
        waiting.append(edit(aten.slice.Tensor, operand, place.dim, start * place.inner, stop * place.inner))
        return waiting[-1]

    args, kwargs = substitute((producer.args, producer.kwargs), fx.Node, piece)
    if axis.apply is None:
        result = edit(call.op, *args, **kwargs)
    else:
        result = axis.apply(edit, named_arguments(call.op, args, kwargs), Part(start, stop))
    node.replace_all_uses_with(edit.reshape(result, value_of(node, facts).shape))
    node.graph.erase_node(node)
    node.graph.erase_node(producer)
    return True
