"""The hooks. Operators are known by name, so nothing here imports bitsandbytes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from snugfit.plugin import Axis, Cost, OpCall, Rates


@hookimpl
def snugfit_axis_rules(call: OpCall) -> list[Axis] | None:
    if call.op.namespace != "bitsandbytes":
        return None
    from snugfit_bitsandbytes._rules import AXES

    return rule(call) if (rule := AXES.get(call.op.name())) else None


@hookimpl
def snugfit_cost(call: OpCall, rates: Rates) -> Cost | None:
    if call.op.namespace != "bitsandbytes":
        return None
    from snugfit_bitsandbytes._rules import COSTS

    return rule(call, rates) if (rule := COSTS.get(call.op.name())) else None
