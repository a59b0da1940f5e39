"""What a real tensor knows about its own history, read from the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from snugfit_fx_tracing._traced import Storage

aten = torch.ops.aten
_CONJUGATES = {aten.conj.default, aten._conj.default, aten.mH.default, aten.matrix_H.default}
_CONJUGATES.add(aten.adjoint.default)


def _shares_memory(node: Any) -> bool:
    return getattr(node.target, "is_view", False) and not node.meta["allocates"]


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
        return bool(node.meta["is_leaf"])
    return not any(each.meta.get("requires_grad") for each in (node, *memory.writes))


def lazy_bits(node: Any) -> tuple[bool, bool]:
    """Whether it is a conjugate view, and whether a negative one. Metadata leaves these flags out."""
    chain = []
    while _shares_memory(node):
        chain.append(node.target)
        node = node.args[0]
    conjugate, negative = node.meta.get("lazy_bits", (False, False))
    for op in reversed(chain):
        negative ^= op is aten._neg_view.default or (op is aten.imag.default and conjugate)
        conjugate = (conjugate ^ (op in _CONJUGATES)) and op not in (aten.real.default, aten.imag.default)
    return conjugate, negative
