"""The costs and derivatives of this package's operators."""

from snugfit.internal.ranks import ON_DEMAND, ORDERED
from snugfit.plugin import Cost, Derivative, OpCall, Rates
from snugfit_autoparallel._comm import operators, weights
from snugfit_autoparallel._lower import norms


def cost_of(call: OpCall, rates: Rates) -> Cost | None:
    if call.op.namespace == ORDERED:
        return operators.cost_of(call)
    if call.op.namespace == ON_DEMAND:
        return weights.cost_of(call, rates)
    if call.op.namespace != norms.NAMESPACE:
        return None
    return norms.cost_of(call) if "moments" in call.named() else Cost(is_monotonic=True)


def derivative_of(call: OpCall) -> Derivative | None:
    return weights.derivative_of(call) if call.op.namespace == ON_DEMAND else None
