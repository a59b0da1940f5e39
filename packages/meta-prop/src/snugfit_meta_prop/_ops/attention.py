"""Torch's `scaled_dot_product_attention`, and the CPU's flash kernels that its derivative is made of."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from snugfit.internal.backends import attention_backend
from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import HALF, dense_strides, has_strides
from snugfit.internal.operators import Emit, infer, substitute
from snugfit.plugin import Along, Axis, OpCall, Part, Rates, TensorMetadata
from snugfit_kernels.internal import ATTENTION_GRADIENTS, takes_turns
from snugfit_meta_prop._derivatives.chain import Composition
from snugfit_meta_prop._derivatives.spellings import laid_out_like
from snugfit_meta_prop._derivatives.traced import traced
from snugfit_meta_prop._ops.libraries.attention import (
    attention_temporaries,
    cpu_backward_workspace,
    cpu_flash_temporaries,
    taped_attention,
)
from snugfit_meta_prop._tables.axes import again, broadcast, pointwise, rule
from snugfit_meta_prop._tables.costs import (
    BEYOND_TRACED,
    FLOPS,
    TEMPORARIES,
    UNEVEN,
    WORK,
    Outputs,
    largest,
    perhaps,
    wide_itemsize,
)
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import CPU_FLASH, CPU_FLASH_BACKWARD, entry

aten = torch.ops.aten


def _queries(call: OpCall, output: TensorMetadata) -> Axis:
    query, _, _, *masks = call.inputs
    inputs = [Along(query.ndim - 2), None, None, *(broadcast(mask, -2) for mask in masks)]
    return Axis(output.shape[-2], inputs, Along(output.ndim - 2))


@rule("scaled_dot_product_attention.default")
def _scaled_dot_product_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    query, key, value = call.inputs[:3]
    batch = list(pointwise(call, output))[:-2]
    if call["enable_gqa"] and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        heads = batch.pop()
        if key.shape[-3] == value.shape[-3]:
            group = query.shape[-3] // key.shape[-3]
            inputs = [
                p if p is None or at in (1, 2) else p._replace(inner=group)
                for at, p in enumerate(heads.inputs)
            ]
            batch.append(Axis(key.shape[-3], inputs, Along(output.ndim - 3, inner=group)))
    yield from batch
    if not call["is_causal"]:
        yield _queries(call, output)
    elif call["attn_mask"] is None and query.shape[-2] <= key.shape[-2]:

        def causal(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            """The queries `start:stop` see no key past `stop`, and a triangle of those after `start`."""
            seen = {name: emit(aten.slice.Tensor, named[name], -2, 0, part.stop) for name in ("key", "value")}
            options = {"dtype": query.dtype, "device": query.device}
            mask = emit(aten.full.default, [part.stop - part.start, part.stop], -torch.inf, **options)
            emit(aten.triu_.default, mask, part.start + 1)
            return again(emit, call.op, named, **seen, attn_mask=mask, is_causal=False)

        yield replace(_queries(call, output), apply=causal, positional=True)


@rule([CPU_FLASH, CPU_FLASH_BACKWARD])
def _cpu_flash_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    query, key, mask = call["query"], call["key"], call["attn_mask"]
    masks, group = [mask] * (mask is not None), query.shape[1] // key.shape[1]
    count = len(call.inputs) - len(masks)
    for dim in range(1 + (group == 1)):
        inputs = [*[Along(dim)] * count, *(broadcast(each, dim - 4) for each in masks)]
        yield Axis(query.shape[dim], inputs, Along(dim))
    if call.op is CPU_FLASH and group > 1:
        heads = Along(1, inner=group)
        inputs = [heads, Along(1), Along(1), *(broadcast(each, -3) and heads for each in masks)]
        yield Axis(key.shape[1], inputs, heads)
    if call.op is CPU_FLASH and not call["is_causal"]:
        yield Axis(query.shape[2], [Along(2), None, None, *(broadcast(each, -2) for each in masks)], Along(2))


UNEVEN.update([aten.scaled_dot_product_attention.default, ATTENTION_GRADIENTS])


@entry(TEMPORARIES, "scaled_dot_product_attention.default")
def _attention_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return attention_temporaries(call, outputs[0], attention_backend(call))


@entry(TEMPORARIES, [CPU_FLASH])
def _flash_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return cpu_flash_temporaries(call)


@entry(TEMPORARIES, [CPU_FLASH_BACKWARD])
def _flash_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    cotangent, query, key = call.inputs[:3]
    as_it_is = has_strides(cotangent, dense_strides(cotangent.shape, [0, 2, 1, 3]))
    gapped = [each.nbytes for each in call.inputs[1:5] if each.stride[-1] != 1]
    return [cotangent.nbytes] * (not as_it_is) + perhaps(
        [*gapped, *cpu_backward_workspace(query, key, call["attn_mask"])]
    )


@entry(FLOPS, [CPU_FLASH, CPU_FLASH_BACKWARD])
def _flash_flops(call: OpCall, output: TensorMetadata) -> int:
    products = 2 if call.op is CPU_FLASH else 5
    return products * output.numel * int(call["key"].shape[-2]) * (1 if call["is_causal"] else 2)


@entry(FLOPS, "scaled_dot_product_attention.default")
def _attention_flops(call: OpCall, output: TensorMetadata) -> int:
    query, key, value = call.inputs[:3]
    scores = math.prod(output.shape[:-1]) * key.shape[-2]
    return scores * (query.shape[-1] + value.shape[-1]) * (1 if call.named().get("is_causal") else 2)


# Only the memory-efficient kernel takes wider heads. At 512 it reaches 135 TFLOP/s on an H200.
_WIDEST_FLASH, _WIDE_HEAD_SHARE = 256, 0.18


@entry(WORK, "scaled_dot_product_attention.default")
@entry(WORK, [CPU_FLASH, CPU_FLASH_BACKWARD, ATTENTION_GRADIENTS])
def _attention_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    rows, width = output.shape[-2:]
    busy = rates.busy_share(output.numel // max(rows * width, 1), rows, rates.tile)
    # The softmax costs the same for any head width, so it weighs most on narrow heads.
    is_half = output.dtype in HALF
    share = (
        _WIDE_HEAD_SHARE if width > _WIDEST_FLASH and output.device.type == "cuda" else min(width / 118, 0.85)
    )
    rate = rates.half_flops * share if is_half else rates.fp32_flops * rates.fp32_attention_share
    return max(flops / max(rate * busy, 1), moving)


@entry(BEYOND_TRACED, "scaled_dot_product_attention.default")
def _spelled_attention_beyond_traced(call: OpCall, biggest: TensorMetadata) -> int:
    """With dropout the CPU spells the formula out, and its mask is in the dtype of the scores."""
    query, key = call.inputs[:2]
    scores = query.numel // max(query.shape[-1], 1) * key.shape[-2]
    return max(query.dtype.itemsize, 4) * scores * (bool(call["dropout_p"]) and query.device.type == "cpu")


@derivative("scaled_dot_product_attention.default")
def _attention_derivative(site: Site) -> Linearised | None:
    call = site.call
    cpu = call.inputs[0].device.type == "cpu"
    if call.inputs[0].device.type not in ("cpu", "cuda") or not all(each.numel for each in call.inputs):
        return None
    if attention_backend(call, site.wanted) == "math":
        return _as_autograd_does(site) if site.form is Form.EAGER else _spelled_out(site)
    if site.form is Form.DIVIDED and call["attn_mask"] is not None:
        return _spelled_out(site)
    if cpu:
        return _cpu_flash(site)
    return _made_again(site) if site.form is Form.DIVIDED else None


def _made_again(site: Site) -> Linearised | None:
    """CUDA's fused kernels, in a form that divides. The backward pass runs the forward kernel once more."""
    emit, call = site.emit, site.call
    query, key, value = call.inputs
    if (
        call["dropout_p"]
        or query.ndim != 4
        or not (query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3])
    ):
        return None

    def grouped(node: Any) -> fx.Node:
        batch, heads, *rest = emit.value(node).shape
        return emit.reshape(node, [batch, key.shape[1], heads // key.shape[1], *rest])

    def pull_back(cotangents: Gradients) -> Gradients:
        operands = grouped(cotangents[0]), grouped(site.inputs[0]), *site.inputs[1:]
        first, *others = emit(ATTENTION_GRADIENTS, *operands, call["is_causal"], call["scale"])
        found = emit.reshape(first, query.shape), *others
        return [each if want else None for each, want in zip(found, site.wanted, strict=True)]

    return Linearised(site.forward(), pull_back)


@rule([ATTENTION_GRADIENTS])
def _gradients_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return (Axis(output.shape[dim], [Along(dim)] * 4, Along(dim)) for dim in range(2))


def _forward_of(call: OpCall) -> OpCall:
    query, key, value = call.inputs[1:]
    flat = infer(OpCall(aten.flatten.using_ints, (query, 1, 2))).output
    options = {"scale": call["scale"], "enable_gqa": query.shape[2] > 1}
    return OpCall(
        aten.scaled_dot_product_attention.default, (flat, key, value, None, 0.0, call["is_causal"]), options
    )


@entry(TEMPORARIES, [ATTENTION_GRADIENTS])
def _gradients_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The forward's result, then its workspace or the backward's. A gradient may be copied at the end."""
    if takes_turns(call["query"].shape):
        # A turn's gradients of the key and the value are freed before the results are made of the totals.
        heads = [infer(OpCall(aten.slice.Tensor, (each, 2, 0, 1))).output for each in call.inputs[:2]]
        turn = OpCall(call.op, (*heads, *call.inputs[2:], call["is_causal"], call["scale"]))
        totals = [each.numel * wide_itemsize(each) for each in outputs[1:]]
        return [*totals, heads[1].nbytes, *_gradients_temporaries(turn, [])]
    forward, wanted = _forward_of(call), (True,) * 3
    result, (saved, backward) = infer(forward).output, taped_attention(forward, wanted)
    ahead = attention_temporaries(forward, result, attention_backend(forward, wanted))
    stages = ahead, [*saved, *backward], [each.nbytes for each in outputs]
    # Heads that were cut from a group may have to be copied to lie in one dimension.
    flattened = [
        x.nbytes for x in call.inputs[:2] if x.stride[1] != x.stride[2] * x.shape[2] and 1 not in x.shape[1:3]
    ]
    return [result.nbytes, *flattened, *perhaps(largest(stages, result.device))]


@entry(FLOPS, [ATTENTION_GRADIENTS])
def _gradients_flops(call: OpCall, output: TensorMetadata) -> int:
    return 7 * _attention_flops(forward := _forward_of(call), infer(forward).output) // 2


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
    chain, emit, source = Composition(site), site.emit, site.call.inputs[0]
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


def _for_each_head(chain: Composition, emit: Emitter, node: fx.Node, heads: int) -> fx.Node:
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
