"""The hooks. Nothing here imports bitsandbytes: a model that uses it has done so."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    import torch

    from snugfit.plugin import Axis, Cost, OpCall, QuantisedLayer, Rates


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


@hookimpl
def snugfit_quantised_layer(module: torch.nn.Module) -> QuantisedLayer | None:
    if (bnb := sys.modules.get("bitsandbytes")) is None:
        return None
    from snugfit_bitsandbytes._layers import describe

    return describe(module, bnb)


@hookimpl
def snugfit_traced_function(function: type) -> type | None:
    if not (function.__module__.startswith("bitsandbytes.") and function.__name__.startswith("MatMul8bit")):
        return None
    from snugfit_bitsandbytes._functions import without_state

    return without_state(function)
