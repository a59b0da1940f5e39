"""Attention divides by batch, head and query. Every piece needs all of its keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._operators import FUSED_ATTENTION
from snugfit_meta_prop._rules.table import again, aten, broadcast, pointwise, rule


def _queries(call: OpCall, output: TensorMetadata) -> Axis:
    query, _, _, *masks = call.inputs
    inputs = [Along(query.ndim - 2), None, None, *(broadcast(mask, -2) for mask in masks)]
    return Axis(output.shape[-2], inputs, Along(output.ndim - 2))


@rule([FUSED_ATTENTION])
def _fused(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield from list(pointwise(call, output))[:-2]
    yield _queries(call, output)


@rule("scaled_dot_product_attention.default")
def _scaled_dot_product(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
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
