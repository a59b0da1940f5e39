"""Checks a trace with symbols against the plain trace of the same call."""

from collections.abc import Hashable, Iterator
from itertools import zip_longest

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo, place_of
from snugfit.internal.operators import freeze, substitute
from snugfit.internal.sizes import READ, in_numbers
from snugfit.plugin import TensorMetadata

aten = torch.ops.aten
_MAY_DO_NOTHING = (aten.reshape.default, aten.slice.Tensor, aten.expand.default)


def first_difference(plain: fx.Graph, symbolic: fx.Graph) -> str | None:
    """Where in the model they part, as they do if it asks `type(length) is int`."""
    for ours, theirs in zip_longest(_steps(plain), _steps(symbolic)):
        if ours is None or theirs is None or ours[1] != theirs[1]:
            return place_of((ours or theirs)[0])
    return None


def _steps(graph: fx.Graph) -> Iterator[tuple[fx.Node, Hashable]]:
    """Torch leaves out some views that change nothing, but only where it can tell without a condition."""
    numbers: dict[fx.Node, str] = {}
    shapes = {node: _shapes(node) for node in graph.nodes}
    count = 0
    for node in (each for each in graph.nodes if each.target is not READ):
        if node.target in _MAY_DO_NOTHING and shapes[node] == shapes[node.all_input_nodes[0]]:
            numbers[node] = numbers[node.all_input_nodes[0]]
            continue
        numbers[node], count = f"%{count}", count + 1
        arguments = substitute(in_numbers((node.args, node.kwargs)), fx.Node, numbers.__getitem__)
        name = getattr(node.target, "__name__", node.op)
        yield node, (name, freeze(arguments), shapes[node])


def _shapes(node: fx.Node) -> Hashable:
    value = in_numbers(NodeInfo(node).tensor_meta)
    return freeze(substitute(value, TensorMetadata, lambda each: (each.shape, each.dtype)))
