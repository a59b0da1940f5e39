"""Moves a slice above the work whose result it throws away, as when only the last token's logits are kept.

A collective runs in no loop. So the edges that a rank sends to its neighbours are computed apart, and the
tensor that they are cut from need never be whole.
"""

from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import has_effect, is_operator, is_random
from snugfit.internal.graphs import Editor, NodeInfo, value_of
from snugfit.internal.operators import named_arguments, substitute
from snugfit.internal.ranks import is_ordered
from snugfit.internal.sizes import bounds
from snugfit.plugin import Along, GraphFacts, OpCall, Part, TensorMetadata, axes_of
from snugfit_autochunk._graphs import written_storages

aten = torch.ops.aten

_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default)
# A slice is an edge, and worth computing twice, if so many of it fit into the whole.
_EDGES = 8


def push_slices_up(graph: fx.Graph, facts: GraphFacts) -> bool:
    written, changed = written_storages(facts), False
    slices = (node for node in graph.nodes if node.target in (aten.slice.Tensor, aten.select.int))
    waiting = [(node, _is_sent(node)) for node in slices]
    while waiting:
        node, is_sent = waiting.pop()
        producer: Any = node.args[0]
        storage = facts.nodes[producer].storage if producer in facts.nodes else None
        # A view of an input costs nothing, and must stay a view of it.
        if (
            storage is not None
            and storage not in written
            and storage.op != "placeholder"
            and not _feeds_random_operator(node)
        ):
            made = _push(node, producer, facts, is_sent and not NodeInfo(producer).requires_grad)
            changed |= made is not None
            waiting += [(each, is_sent) for each in made or ()]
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


def _is_sent(node: fx.Node) -> bool:
    """To other ranks, and read by nothing else."""
    return bool(node.users) and all(
        is_ordered(user.target) or (user.target in (*_VIEWS, aten.stack.default) and _is_sent(user))
        for user in node.users
    )


def _kept_range(node: fx.Node, source: TensorMetadata) -> tuple[int, int, int] | None:
    named = named_arguments(node.target, node.args, node.kwargs)
    dim = named["dim"] % source.ndim
    if node.target is aten.select.int:
        return dim, named["index"] % source.shape[dim], named["index"] % source.shape[dim] + 1
    start, stop, step = bounds(named["start"], named["end"], named["step"], source.shape[dim])
    return (dim, start, stop) if step == 1 and stop > start else None


def _push(node: fx.Node, producer: fx.Node, facts: GraphFacts, is_sent: bool) -> list[fx.Node] | None:
    """Gives the slices that it has made, or None if it has changed nothing."""
    is_shared = len(producer.users) != 1
    if (is_shared and not is_sent) or not is_operator(producer.target) or has_effect(producer):
        return None
    edit = Editor(producer, facts)
    source = edit.value(producer)
    kept = _kept_range(node, source)
    if kept is None or (_EDGES if is_shared else 2) * (kept[2] - kept[1]) > source.shape[kept[0]]:
        return None
    dim, start, stop = kept
    call = OpCall(producer.target, *substitute((producer.args, producer.kwargs), fx.Node, edit.value))
    axis = next((a for a in axes_of(call) if a.output == Along(dim) and a.halo is None), None)
    if axis is None or any(place is not None and place.outer != 1 for place in axis.inputs):
        return None
    # A sum would lead on up the whole residual stream, and a copy is made in order to be whole.
    if is_shared and (call.op is aten.clone.default or sum(x is not None for x in axis.inputs) != 1):
        return None
    places, made = iter(axis.inputs), list[fx.Node]()

    def piece(operand: fx.Node) -> fx.Node:
        if (place := next(places)) is None:
            return operand
        made.append(edit(aten.slice.Tensor, operand, place.dim, start * place.inner, stop * place.inner))
        return made[-1]

    args, kwargs = substitute((producer.args, producer.kwargs), fx.Node, piece)
    if axis.apply is None:
        result = edit(call.op, *args, **kwargs)
    else:
        result = axis.apply(edit, named_arguments(call.op, args, kwargs), Part(start, stop))
    node.replace_all_uses_with(edit.reshape(result, value_of(node, facts).shape))
    node.graph.erase_node(node)
    if not is_shared:
        node.graph.erase_node(producer)
    return made
