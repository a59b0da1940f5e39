"""Torch's `scaled_dot_product_attention`: spelled out, as the CPU's fused kernels, or left to autograd."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.infer import infer
from snugfit._graph.layouts import HALF, attention_backend
from snugfit._graph.values import has_strides, substitute
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.attention_gradients import taped_attention
from snugfit_meta_prop._derivatives.chain import Chain
from snugfit_meta_prop._derivatives.spellings import laid_out_like
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._derivatives.traced import traced
from snugfit_meta_prop._operators import CPU_FLASH, CPU_FLASH_BACKWARD

__all__ = ["taped_attention"]

aten = torch.ops.aten


@derivative("scaled_dot_product_attention.default")
def _attention(site: Site) -> Linearised | None:
    call = site.call
    cpu = call.inputs[0].device.type == "cpu"
    if call.inputs[0].device.type not in ("cpu", "cuda") or not all(each.numel for each in call.inputs):
        return None
    if attention_backend(call, site.wanted) == "math":
        return _as_autograd_does(site) if site.form is Form.EAGER else _spelled_out(site)
    if site.form is Form.DIVIDED and call["attn_mask"] is not None:
        return _spelled_out(site)
    return _cpu_flash(site) if cpu else None


def _additive(emit: Emitter, mask: fx.Node | None, query: TensorMetadata) -> fx.Node | None:
    if mask is None or emit.value(mask).dtype != torch.bool:
        return mask
    options = {"dtype": query.dtype, "device": query.device}
    kept, dropped = (emit(aten.full.default, [], value, **options) for value in (0.0, -math.inf))
    return emit.one(aten.where.self, mask, kept, dropped)


def _as_autograd_does(site: Site) -> Linearised | None:
    emit, op = site.emit, aten._scaled_dot_product_attention_math.default
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = site.named.values()
    args = query, key, value, _additive(emit, mask, site.call.inputs[0]), dropout_p, is_causal
    kwargs = {"scale": scale, "enable_gqa": enable_gqa}
    call = OpCall(op, substitute(args, fx.Node, emit.value), kwargs)
    if (found := traced(replace(site, call=call, args=args, kwargs=kwargs))) is None:
        return None
    result, weights = found.result
    # Torch ends by casting the weights, which nothing reads, and holds the mask until then.
    for held in filter(None, (weights, args[3])):
        emit(aten._assert_tensor_metadata.default, held)
    result = laid_out_like(emit, result, infer(site.call).output)
    return Linearised(result, lambda cotangents: found.pull_back([*cotangents, None]))


def _spelled_out(site: Site) -> Linearised:
    """The steps of torch's math kernel, so that a dropout draws what it draws."""
    chain, emit, source = Chain(site), site.emit, site.call.inputs[0]
    named = chain.named
    widens = source.dtype in HALF and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    dtype = torch.float32 if widens else source.dtype
    query, key, value = (chain.cast(named[name], dtype) for name in ("query", "key", "value"))
    if named["enable_gqa"]:
        key, value = (_for_each_head(chain, emit, each, source.shape[-3]) for each in (key, value))
    scale = source.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    root = math.sqrt(abs(scale))
    query, key = chain(aten.mul.Tensor, query, math.copysign(root, scale)), chain(aten.mul.Tensor, key, root)
    *batch, keys, width = range(emit.value(key).ndim)
    scores = chain(aten.matmul.default, query, chain(aten.permute.default, key, [*batch, width, keys]))
    for mask in (named["attn_mask"], _causal(emit, emit.value(scores)) if named["is_causal"] else None):
        if mask is not None:
            bias = _additive(emit, mask, emit.value(scores))
            scores = chain.cast(chain(aten.add.Tensor, scores, bias), dtype)
    # Only a mask can hide a whole row, which then has weights of zero.
    weights = chain(
        aten.softmax.int if named["attn_mask"] is None else aten._safe_softmax.default, scores, -1
    )
    if named["dropout_p"]:
        weights = chain(aten.dropout.default, weights, named["dropout_p"], True)
    return chain.ending_in(chain.cast(chain(aten.matmul.default, weights, value), source.dtype))


def _for_each_head(chain: Chain, emit: Emitter, node: fx.Node, heads: int) -> fx.Node:
    group = heads // emit.value(node).shape[-3]
    return node if group == 1 else chain(aten.repeat_interleave.self_int, node, group, -3)


def _causal(emit: Emitter, scores: TensorMetadata) -> fx.Node:
    options = {"dtype": scores.dtype, "device": scores.device}
    hidden = emit(aten.full.default, list(scores.shape[-2:]), -math.inf, **options)
    return emit.one(aten.triu.default, hidden, 1)


def _cpu_flash(site: Site) -> Linearised | None:
    emit, named, query = site.emit, site.named, site.call.inputs[0]
    output, statistics = infer(OpCall(CPU_FLASH, site.call.inputs[:3])).output
    # The meta device may describe the results otherwise than the kernel makes them.
    wide = torch.promote_types(query.dtype, torch.float32)
    if statistics.dtype != wide or not has_strides(output, infer(site.call).output.stride):
        return None
    operands, settings = site.inputs[:3], (0.0, named["is_causal"])
    options: dict[str, Any] = {
        "attn_mask": _additive(emit, named["attn_mask"], query),
        "scale": named["scale"],
    }
    result, logsumexp = emit(CPU_FLASH, *operands, *settings, **options)

    def pull_back(cotangents: Gradients) -> Gradients:
        found = emit(CPU_FLASH_BACKWARD, cotangents[0], *operands, result, logsumexp, *settings, **options)
        return [each if want else None for each, want in zip((*found, None), site.wanted, strict=False)]

    return Linearised(result, pull_back)
