"""What a real tensor knows about its own history, read from the graph."""

from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.layouts import LazyBits
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._traced import Storage

aten = torch.ops.aten


def _shares_memory(node: Any) -> bool:
    return getattr(node.target, "is_view", False) and not RecordInfo(node).allocates


def is_view(node: fx.Node) -> bool:
    return _shares_memory(node) and node.target is not aten.detach.default


def history(node: Any) -> Any:
    """The node that a chain of views begins at, as autograd sees it."""
    while is_view(node):
        node = node.args[0]
    return node


def is_leaf(node: fx.Node, memory: Storage) -> bool:
    """Of a tensor that requires a gradient: no operator with a gradient made it, or wrote into it."""
    if node.op == "placeholder":
        return bool(NodeInfo(node).is_leaf)
    return not any(NodeInfo(each).requires_grad for each in (node, *memory.writes))


def lazy_bits_of(node: fx.Node) -> LazyBits:
    return NodeInfo(node).lazy_bits
