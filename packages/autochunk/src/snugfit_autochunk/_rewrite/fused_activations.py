"""Finds an activation that is spelled out in arithmetic, such as `0.5 * x * (1 + tanh(...))`.

Spellings differ in order and in their constants' digits, so one is known by its values. It is made only of
sums, products and one smooth function, so it cannot agree on a fine grid and differ elsewhere.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import fx

from snugfit.internal.calls import plain_dispatch
from snugfit.internal.layouts import HALF, same_layout
from snugfit.internal.operators import substitute
from snugfit.plugin import Match, Op, Rewrite, Steps
from snugfit_autochunk._graphs import operator_of

aten = torch.ops.aten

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


def _fuse(match: Match) -> fx.Node | None:
    root, last = match["smooth"], match.node
    value = match.value(root)
    if value.device.type not in _FUSED_ON or value.dtype not in (torch.float32, *HALF) or last is root:
        return None
    source, steps = _expression(last, root)
    if source is None or not match.is_steady(source):
        return None
    if not all(same_layout(match.value(each), value) for each in (source, last)):
        return None
    places = {node: f"%{at}" for at, node in enumerate([source, *steps])}
    formula = tuple((n.target, substitute(n.args, fx.Node, places.__getitem__)) for n in steps)
    op, options = _ACTIVATIONS[root.target]
    return match.one(op, source, **options) if _agrees(formula, root.target) else None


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


@lru_cache(maxsize=256)
def _agrees(formula: tuple[tuple[Any, Any], ...], smooth: Any) -> bool:
    """In a step's arguments, "%0" is the input, and "%n" the result of step n."""
    op, options = _ACTIVATIONS[smooth]
    with plain_dispatch():
        exponents = torch.linspace(-20, 20, 401, dtype=torch.float64, device="cpu")
        values = [points := torch.cat([exponents.exp2(), -exponents.exp2()])]
        for step, args in formula:
            values.append(step(*substitute(args, str, lambda place: values[int(place[1:])])))
        return bool(((values[-1] - op(points, **options)).abs() <= _TOLERANCE * points.abs()).all())


ACTIVATION = Rewrite(Steps(Op(_ACTIVATIONS, name="smooth"), _ARITHMETIC, "steps", _MOST_STEPS), _fuse)
