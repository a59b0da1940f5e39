"""Finds an RMS norm spelled out as `x * rsqrt(mean(x ** 2) + eps)`, with its casts and weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from snugfit._graph.layouts import HALF
from snugfit._graph.values import is_contiguous, named_arguments
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten, value_of

# Elsewhere `rms_norm` is itself spelled out.
_FUSED_ON = ("cuda",)


def fuse_rms_norms(graph: fx.Graph, facts: GraphFacts) -> bool:
    if facts.device.type not in _FUSED_ON:
        return False
    writes = [node for node, known in facts.nodes.items() if known.writes]
    roots = graph.find_nodes(op="call_function", target=aten.rsqrt.default)
    fused = [root for root in roots if _fuse(root, facts, writes)]
    return bool(fused)


def _fuse(root: fx.Node, facts: GraphFacts, writes: list[fx.Node]) -> bool:
    found, last = _mean_square(root, facts), _only_user(root, aten.mul.Tensor)
    if found is None or last is None:
        return False
    source, eps = found
    narrow = source.args[0] if _is_cast(source, facts, HALF, (torch.float32,)) else source
    scaled = _other(last, root)
    if scaled is not source and scaled is not narrow:
        return False
    # The kernel widens as it reads and rounds as it writes.
    back = _only_user(last, aten._to_copy.default)
    if (
        narrow is not source
        and back
        and _is_cast(back, facts, (torch.float32,), (value_of(narrow, facts).dtype,))
    ):
        source, last = narrow, back
    value, weight = value_of(source, facts), None
    if (user := _only_user(last, aten.mul.Tensor)) and isinstance(factor := _other(user, last), fx.Node):
        given = value_of(factor, facts)
        alike = (given.shape, given.dtype, given.device) == (value.shape[-1:], value.dtype, value.device)
        if alike and factor is not last:
            weight, last = factor, user
    if not is_contiguous(value) or any(narrow < node < last for node in writes):
        return False
    last.replace_all_uses_with(
        Editor(last, facts)(aten.rms_norm.default, source, [value.shape[-1]], weight, eps)
    )
    return True


def _mean_square(root: fx.Node, facts: GraphFacts) -> tuple[Any, float] | None:
    """`x` and `eps`, if `root` is `rsqrt(mean(x ** 2, -1, keepdim=True) + eps)` in float32."""
    added: Any = root.args[0]
    if added.target not in (aten.add.Tensor, aten.add.Scalar) or added.kwargs or len(added.args) != 2:
        return None
    mean, eps = added.args
    if not isinstance(eps, float) or mean.target is not aten.mean.dim:
        return None
    named = named_arguments(mean.target, mean.args, mean.kwargs)
    squared = named["self"]
    if squared.target is not aten.pow.Tensor_Scalar or squared.args[1] != 2:
        return None
    value = value_of(squared.args[0], facts)
    by_row = list(named["dim"] or ()) in ([-1], [value.ndim - 1]) and named["keepdim"] and value.ndim > 0
    alone = all(len(each.users) == 1 for each in (added, mean, squared))
    usable = value.dtype == torch.float32 and named["dtype"] is None and value.numel > 0
    return (squared.args[0], eps) if by_row and alone and usable and value.device == facts.device else None


def _only_user(node: fx.Node, op: Any) -> fx.Node | None:
    return next((user for user in node.users if user.target is op and len(node.users) == 1), None)


def _other(product: fx.Node, factor: fx.Node) -> Any:
    return product.args[product.args[0] is factor]


def _is_cast(node: fx.Node, facts: GraphFacts, sources: Any, results: Any) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    before, after = value_of(node.args[0], facts), value_of(node, facts)
    return bool(before.dtype in sources and after.dtype in results and before.device == after.device)
