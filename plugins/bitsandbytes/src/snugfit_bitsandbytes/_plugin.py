"""The hooks. bitsandbytes is imported only for its optimizers: a model that uses it has done so."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.plugin import OptimizerSource, Quantisation, hookimpl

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


@hookimpl
def snugfit_optimizers() -> dict[str, OptimizerSource]:
    def make(name: str, weights: Any) -> Any:
        return getattr(import_module("bitsandbytes.optim"), name)(weights)

    return {
        f"{name.lower()}8bit": OptimizerSource(
            label=f"8-bit {name}",
            make=partial(make, f"{name}8bit"),
            code=f"bitsandbytes.optim.{name}8bit({{}})",
        )
        for name in ("AdamW", "Adam", "Lion")
    }


@hookimpl
def snugfit_quantisations() -> dict[str, Quantisation]:
    def stand_in(bits: int, layer: torch.nn.Linear) -> torch.nn.Module:
        from snugfit_bitsandbytes._stand_ins import PackedLinear

        return PackedLinear(layer, bits)

    four_bit = {
        kind: Quantisation(
            label=f"4-bit {kind.upper()}",
            stand_in=partial(stand_in, 4),
            code=f'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="{kind}", '
            "bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype={dtype})",
        )
        for kind in ("nf4", "fp4")
    }
    eight_bit = Quantisation(
        label="8-bit",
        stand_in=partial(stand_in, 8),
        code="BitsAndBytesConfig(load_in_8bit=True)",
        caveat="bitsandbytes' 8-bit layers find outliers in the data, so they cannot be planned ahead",
    )
    return {**four_bit, "int8": eight_bit}
