"""The axis rules: one table, keyed by operator, of how each call's work divides."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from snugfit._graph.effects import is_random, written_arguments
from snugfit._graph.infer import infer
from snugfit._graph.values import instances
from snugfit.plugin import Axis, OpCall, TensorMetadata
from snugfit_meta_prop._operators import is_pointwise
from snugfit_meta_prop._rules import (
    attention,
    contractions,
    gradients,
    indexing,
    kernels,
    losses,
    norm_gradients,
    reductions,
    rows,
    shapes,
    window_gradients,
    windows,
)
from snugfit_meta_prop._rules.table import RULES, pointwise

__all__ = [
    "attention",
    "axes_of",
    "contractions",
    "gradients",
    "indexing",
    "kernels",
    "losses",
    "norm_gradients",
    "reductions",
    "rows",
    "shapes",
    "window_gradients",
    "windows",
]


@lru_cache(maxsize=1 << 14)
def axes_of(call: OpCall) -> Sequence[Axis] | None:
    rule = RULES.get(call.op) or (pointwise if is_pointwise(call.op) else None)
    if rule is None:
        return None
    # Pieces would draw other random numbers than the whole, or repeat a write.
    if is_random(call.op, call.args, call.kwargs) or written_arguments(call.op, call.args, call.kwargs):
        return ()
    output = next(instances(infer(call).output, TensorMetadata), None)
    if output is None or not output.numel:
        return ()
    return tuple(axis for axis in rule(call, output) if axis.size > 1)
