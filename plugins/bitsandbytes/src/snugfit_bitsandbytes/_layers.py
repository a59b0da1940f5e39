"""Where the 4-bit and 8-bit layers keep what a weight is unpacked with."""

from typing import Any

import torch

from snugfit.plugin import QuantisedLayer

_SCALES = ("absmax", "code", "offset", "state2.absmax", "state2.code")
_UNQUANTISED = "It is not quantised yet. Call .to('cpu') on the layer, which does that."
_REPACKED = (
    "A call in eval mode has repacked it for this CPU. Offload the model before its first call, or call "
    "state_dict(), which unpacks it."
)


def describe(module: Any, bnb: Any) -> QuantisedLayer | None:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if isinstance(weight, bnb.nn.Params4bit):
        return _four_bit(module, weight)
    if isinstance(weight, bnb.nn.Int8Params):
        return _eight_bit(weight)
    # A parametrisation that unpacks a plain parameter, as for a mixture's experts.
    if isinstance(state := vars(module).get("quant_state"), bnb.functional.QuantState):
        return QuantisedLayer(tensors=_scales("quant_state", state.quant_type))
    return None


def _scales(path: str, form: str) -> dict[str, str]:
    return {f"{path}.{each}": f"{form}.{each}" for each in _SCALES}


def _four_bit(module: Any, weight: Any) -> QuantisedLayer:
    if (state := weight.quant_state) is None:
        return QuantisedLayer(tensors={}, refusal=_UNQUANTISED)
    # A checkpoint would convert between floating dtypes, which here only carry the codes' bits.
    form = state.quant_type + str(weight.dtype).removeprefix("torch") * weight.is_floating_point()
    tensors = {"weight": "weight", **_scales("weight.quant_state", form)}
    if getattr(module, "quant_state", None) is state:
        tensors |= _scales("quant_state", form)
    repacks = getattr(module, "support_avx512bf16_for_cpu", False)
    return QuantisedLayer(
        tensors=tensors,
        casts={"bias": getattr(module, "compute_dtype", None)},
        # It would give the weight another shape, in the first call in eval mode.
        settings={"support_avx512bf16_for_cpu": False} if repacks else {},
        refusal=_REPACKED if getattr(state, "packing_format_for_cpu", False) else None,
    )


def _eight_bit(weight: Any) -> QuantisedLayer:
    """A first call hands the codes and the scales to the layer's `state`, unless `weight.CB` is None."""
    if weight.has_fp16_weights:
        return QuantisedLayer(
            tensors={}, refusal="It is quantised in each call. Pass has_fp16_weights=False."
        )
    if weight.dtype != torch.int8:
        return QuantisedLayer(tensors={}, refusal=_UNQUANTISED)
    codes, scales = ("weight", "weight.CB", "state.CB"), ("weight.SCB", "state.SCB")
    tensors = dict.fromkeys(codes, "weight") | dict.fromkeys(scales, "SCB")
    return QuantisedLayer(tensors=tensors, casts={"bias": None}, settings={"weight.CB": None})
