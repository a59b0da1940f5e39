"""The derivatives of our own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.values import instances
from snugfit_kernels._attention_gradients import pull_back as attention_gradients
from snugfit_kernels._attention_gradients import saves_statistics
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._operators import FUSED_ATTENTION, TILED_COPY

aten, ours = torch.ops.aten, torch.ops.snugfit


@derivative([TILED_COPY])
def _dense_copy(site: Site) -> Linearised:
    return Linearised(site.forward(), lambda gradients: gradients)


@derivative([FUSED_ATTENTION])
def _attention(site: Site) -> Linearised:
    """Autograd saves only the operands, and makes the statistics when it needs them."""
    emit, call, operands = site.emit, site.call, list(site.named.values())
    saves = saves_statistics(call["query"], call["value"], call["biases"], call["query"].device.type)

    def with_statistics() -> Any:
        return emit(ours.attention_with_statistics.default, *operands) if saves else ()

    saved = () if site.form is Form.EAGER else with_statistics()

    def pull_back(gradients: Gradients) -> Gradients:
        inputs = site.inputs
        if gradients[0] is None:
            return [None] * len(inputs)
        floating, statistics, made = 3 + len(call["biases"]), saved or with_statistics(), list[Any]()

        def record(*arguments: Any) -> Any:
            made.append(emit(*arguments))
            return made[-1]

        found = attention_gradients(record, gradients[0], operands, statistics, site.wanted[:floating])
        if site.form is Form.EAGER:  # Python holds all of these to the end, wanted or not.
            for node in instances((statistics, made), fx.Node):
                emit(aten._assert_tensor_metadata.default, node)
        summed = [
            each and _sum_to(emit, each, emit.value(node).shape)
            for each, node in zip(found, inputs, strict=False)
        ]
        return [*summed, *[None] * (len(inputs) - floating)]

    return Linearised(saved[0] if saved else site.forward(), pull_back)


def _sum_to(emit: Emitter, node: fx.Node, shape: Sequence[int]) -> fx.Node:
    full = emit.value(node).shape
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    if dims := [dim for dim, size in enumerate(full) if size != padded[dim]]:
        node = emit.one(aten.sum.dim_IntList, node, dims, True)
    return emit.reshape(node, shape)


@derivative([ours.cross_entropy_rows.default])
def _cross_entropy(site: Site) -> Linearised | None:
    named = site.named
    if named["partial"]:
        return None
    results = site.forward()

    def pull_back(gradients: Gradients) -> Gradients:
        """The statistics are for the backward alone, and pass no gradient on."""
        operands = named["logits"], named["labels"], *results[1:], gradients[0], named["on"], named["off"]
        return [gradients[0] and site.emit(ours.cross_entropy_gradient.default, *operands), None]

    return Linearised(results, pull_back)


@derivative([ours.weigh_labels.default])
def _weigh_labels(site: Site) -> Linearised:
    if any(site.wanted[1:]):
        raise RuntimeError("A cross-entropy is not differentiable with respect to its class weights.")

    def pull_back(gradients: Gradients) -> Gradients:
        found = gradients[0] and site.emit(site.call.op, *{**site.named, "values": gradients[0]}.values())
        return [found, *[None] * (len(site.inputs) - 1)]

    return Linearised(site.forward(), pull_back)
