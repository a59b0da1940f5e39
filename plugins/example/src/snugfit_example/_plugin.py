"""The hooks. Each imports its work when it is asked, so that loading the plugin needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from snugfit.plugin import Axis, Cost, Derivative, ModelSource, OpCall, Rewrite

_OPERATOR = "snugfit_example::manhattan"


@hookimpl
def snugfit_axis_rules(call: OpCall) -> list[Axis] | None:
    from snugfit_example._rules import axes

    return axes(call) if call.op.name() == _OPERATOR else None


@hookimpl
def snugfit_cost(call: OpCall) -> Cost | None:
    from snugfit_example._rules import cost

    return cost(call) if call.op.name() == _OPERATOR else None


@hookimpl
def snugfit_derivative(call: OpCall) -> Derivative | None:
    from snugfit.plugin import Derivative
    from snugfit_example._rules import backward

    return Derivative(backward) if call.op.name() == _OPERATOR else None


@hookimpl
def snugfit_patterns() -> list[Rewrite]:
    from snugfit_example._rewrite import REWRITE

    return [REWRITE]


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if name != "prototypes":
        return None
    from snugfit_example._model import SOURCE

    return SOURCE
