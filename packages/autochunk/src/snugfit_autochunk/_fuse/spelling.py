"""A plan in the form that is easiest to fuse: pure, with the element-wise parts of other operators apart."""

from typing import Any, cast

import torch
from torch import fx

from snugfit.internal.effects import is_operator, written_arguments
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import named_arguments, operators, positional
from snugfit.internal.sizes import in_numbers, mapped
from snugfit_autochunk._generate.ops.products import MOST_VECTORS
from snugfit_autochunk._graphs import PlanInfo, label

aten = torch.ops.aten

_CONVOLUTIONS = {op: dims for dims in (1, 2, 3) for op in operators(f"conv{dims}d conv_transpose{dims}d")}
# Each with its form in place, and the layout of the copy that it starts with.
_SCATTERS: dict[Any, tuple[Any, torch.memory_format]] = {
    aten.index_add.default: (aten.index_add_.default, torch.contiguous_format),
    aten.index_put.default: (aten.index_put_.default, torch.preserve_format),
}


def spelled_for_fusing(source: fx.Graph) -> fx.Graph:
    """A copy."""
    graph = mapped(source, lambda each: each)
    for node in list(graph.nodes):
        if (pure := PlanInfo(node).pure_form) is not None:
            node.target, node.args = pure[0], node.args[::-1] if pure[1] else node.args
            PlanInfo(node).pure_form = None
        elif node.target in _CONVOLUTIONS:
            _split_bias(node)
        elif node.target in _SCATTERS:
            _split_copy(node)
        elif is_operator(node.target) and _returns_its_target(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
    for node in graph.find_nodes(op="call_function", target=aten.addmm_.default):
        _split_product(node)
    return graph


def _returns_its_target(node: fx.Node) -> bool:
    op: Any = node.target
    returns = op._schema.returns
    is_alias = len(returns) == 1 and returns[0].alias_info is not None
    return is_alias and list(written_arguments(op, node.args, node.kwargs)) == [node.args[0]]


def _split_bias(node: fx.Node) -> None:
    """cuDNN adds none, so torch does that in a pass of its own."""
    named = named_arguments(node.target, node.args, node.kwargs)
    if (bias := named["bias"]) is None or NodeInfo(bias).is_fetched:
        return
    args, node.kwargs = positional(node.target, {**named, "bias": None})
    node.args, users = tuple(args), list(node.users)
    with node.graph.inserting_before(node.next):
        shape = [-1, *[1] * _CONVOLUTIONS[node.target]]
        column = node.graph.call_function(aten.reshape.default, (bias, shape))
        total = node.graph.create_node(
            "call_function", aten.add.Tensor, (node, column), name=label(node, "add")
        )
    NodeInfo(total).update(NodeInfo(node))
    for user in users:
        user.replace_input_with(node, total)


def _split_product(node: fx.Node) -> None:
    """A product with a few vectors is a sum that can end a kernel. Its totals are those of a loop."""
    total, left, right = cast(tuple[fx.Node, ...], node.args)
    value = in_numbers(NodeInfo(total).tensor_meta)
    if node.kwargs or value is None or value.shape[1] > MOST_VECTORS:
        return
    with node.graph.inserting_before(node):
        product = node.graph.create_node(
            "call_function", aten.mm.default, (left, right), name=label(node, "mm")
        )
    NodeInfo(product).update(NodeInfo(node).provenance())
    node.target, node.args = aten.add_.Tensor, (total, product)


def _split_copy(node: fx.Node) -> None:
    node.target, layout = _SCATTERS[node.target]
    with node.graph.inserting_before(node):
        copy = node.graph.create_node(
            "call_function",
            aten.clone.default,
            node.args[:1],
            {"memory_format": layout},
            label(node, "total"),
        )
    NodeInfo(copy).update(NodeInfo(node))
    node.replace_all_uses_with(copy)
    node.update_arg(0, copy)
