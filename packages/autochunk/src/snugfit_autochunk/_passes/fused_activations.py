"""Finds an activation that is spelled out in arithmetic, such as `0.5 * x * (1 + tanh(...))`.

Spellings differ in order and in their constants' digits, so one is known by its values. It is made only of
sums, products and one smooth function, so it cannot agree on a fine grid and differ elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snugfit._graph.infer import plain_dispatch
from snugfit._graph.layouts import HALF
from snugfit._graph.values import same_layout, substitute
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten, operator_of, value_of

_FUSED_ON = ("cuda",)
# By the smooth function inside them.
_ACTIVATIONS: dict[Any, tuple[Any, dict[str, Any]]] = {
    aten.tanh.default: (aten.gelu.default, {"approximate": "tanh"}),
    aten.erf.default: (aten.gelu.default, {}),
    aten.sigmoid.default: (aten.silu.default, {}),
}
_ARITHMETIC = {
    *(getattr(op, overload) for op in (aten.add, aten.mul, aten.div) for overload in ("Tensor", "Scalar")),
    aten.pow.Tensor_Scalar,
}
_MOST_STEPS = 12
# A sixth of float32's rounding. sqrt(2 / pi) to eight digits is within it.
_TOLERANCE = 1e-8


def fuse_activations(graph: fx.Graph, facts: GraphFacts) -> bool:
    if facts.device.type not in _FUSED_ON:
        return False
    writes = [node for node, known in facts.nodes.items() if known.writes]
    verdicts: dict[str, bool] = {}
    roots = [node for node in graph.nodes if node.target in _ACTIVATIONS and node in facts.nodes]
    fused = [root for root in roots if _fuse(root, facts, writes, verdicts)]
    return bool(fused)


def _fuse(root: fx.Node, facts: GraphFacts, writes: list[fx.Node], verdicts: dict[str, bool]) -> bool:
    last, value = root, value_of(root, facts)
    if value.dtype not in (torch.float32, *HALF):
        return False
    while len(last.users) == 1 and _is_arithmetic(last := next(iter(last.users))):
        source, steps = _expression(last, root)
        if source is None or any(source < node < last for node in writes):
            continue
        if not all(same_layout(value_of(each, facts), value) for each in (source, last)):
            continue
        places = {node: f"%{at}" for at, node in enumerate([source, *steps])}
        key = repr([(n.target, substitute(n.args, fx.Node, places.__getitem__)) for n in steps])
        if key not in verdicts:
            verdicts[key] = _agrees(source, steps, *_ACTIVATIONS[root.target])
        if verdicts[key]:
            op, options = _ACTIVATIONS[root.target]
            last.replace_all_uses_with(Editor(last, facts)(op, source, **options))
            return True
    return False


def _is_arithmetic(node: fx.Node) -> bool:
    """A polynomial: it divides only by a number, and raises only to a square or a cube."""
    if node.target not in _ARITHMETIC or node.kwargs:
        return False
    kind = operator_of(node).overloadpacket
    if kind is aten.pow:
        return node.args[1] in (2, 3)
    return kind is not aten.div or not isinstance(node.args[1], fx.Node)


def _expression(last: fx.Node, root: fx.Node) -> tuple[fx.Node | None, list[fx.Node]]:
    """The one tensor that `last` is made from through `root`, and the steps, which nothing else reads."""
    steps, operands = list[fx.Node](), {last}
    while operands and (len(operands) > 1 or root not in steps):
        node = max(operands)
        is_inner = node is last or set(node.users) <= set(steps)
        if not is_inner or not (node is root or _is_arithmetic(node)) or len(steps) == _MOST_STEPS:
            return None, []
        steps.insert(0, node)
        operands = (operands - {node}) | set(node.all_input_nodes)
    return next(iter(operands), None), steps


def _agrees(source: fx.Node, steps: Sequence[fx.Node], op: Any, options: dict[str, Any]) -> bool:
    with plain_dispatch():
        exponents = torch.linspace(-20, 20, 401, dtype=torch.float64, device="cpu")
        values = {source: (points := torch.cat([exponents.exp2(), -exponents.exp2()]))}
        for step in steps:
            values[step] = operator_of(step)(*substitute(step.args, fx.Node, values.__getitem__))
        return bool(((values[steps[-1]] - op(points, **options)).abs() <= _TOLERANCE * points.abs()).all())
