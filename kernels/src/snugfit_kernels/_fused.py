"""The fused kernels that snugfit is told of. Patterns are tried in this order."""

from typing import Any

from snugfit.plugin import Axis, Cost, Derivative, OpCall, Rates, results_of
from snugfit_kernels._attention import pattern as attention_pattern
from snugfit_kernels._attention import rules as attention
from snugfit_kernels._common.rules import Rules
from snugfit_kernels._cross_entropy import pattern as cross_entropy_pattern
from snugfit_kernels._cross_entropy import rules as cross_entropy
from snugfit_kernels._dense_copy import rules as dense_copy
from snugfit_kernels._layer_norm import rules as layer_norm
from snugfit_kernels._linear import rules as linear
from snugfit_kernels._padded_linear import pattern as padded_linear

REWRITES = [
    each.REWRITE
    for each in (attention_pattern, cross_entropy_pattern, linear, padded_linear, layer_norm, dense_copy)
]
RULES: dict[Any, Rules] = (
    attention.RULES | cross_entropy.RULES | linear.RULES | layer_norm.RULES | dense_copy.RULES
)


def axes(call: OpCall) -> list[Axis] | None:
    if call.op not in RULES:
        return None
    result = results_of(call)[0]
    return [axis for axis in RULES[call.op].axes(call, result) if axis.size > 1] if result.numel else []


def cost(call: OpCall, rates: Rates) -> Cost | None:
    return RULES[call.op].cost(call, results_of(call)[0], rates) if call.op in RULES else None


def derivative(call: OpCall) -> Derivative | None:
    return RULES[call.op].derivative(call) if call.op in RULES else None
