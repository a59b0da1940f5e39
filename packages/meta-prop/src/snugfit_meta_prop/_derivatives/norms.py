"""Normalisations. Each gives its input's gradient apart from its parameters', which is a reduction."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.infer import infer
from snugfit._graph.layouts import is_channels_last, is_fused_rms_norm
from snugfit._graph.values import dense_strides, has_strides, memory_order
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative

aten, ours = torch.ops.aten, torch.ops.snugfit
_LEARNED = "input", "weight", "bias"


def wanted_names(site: Site) -> set[str]:
    """The arguments that need a gradient, for an operator that takes no list of tensors."""
    names = (name for name, value in site.named.items() if isinstance(value, fx.Node))
    return {name for name, wanted in zip(names, site.wanted, strict=True) if wanted}


def by_name(site: Site, found: Mapping[str, fx.Node | None]) -> Gradients:
    """The gradient of each input, in its own dtype."""
    emit, wanted = site.emit, wanted_names(site)
    pairs = (
        (found.get(name) if name in wanted else None, value)
        for name, value in site.named.items()
        if isinstance(value, fx.Node)
    )
    return [gradient and emit.cast(gradient, emit.value(node).dtype) for gradient, node in pairs]


def is_plain(site: Site) -> bool:
    return all(each.numel and not each.dtype.is_complex for each in site.call.inputs)


def _laid_out(site: Site, result: fx.Node) -> fx.Node:
    expected = infer(site.call).output
    same = has_strides(site.emit.value(result), expected.stride)
    return result if same else site.emit.copy(result, memory_order(expected))


@derivative("layer_norm.default")
def _layer_norm(site: Site) -> Linearised | None:
    if not is_plain(site):
        return None
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    source, shape, weight, bias = (named[name] for name in ("input", "normalized_shape", "weight", "bias"))
    result, mean, scale = emit(aten.native_layer_norm.default, source, shape, weight, bias, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        def backward(*mask: bool) -> Any:
            arguments = gradients[0], source, shape, mean, scale, weight, bias, list(mask)
            return emit(aten.native_layer_norm_backward.default, *arguments) if any(mask) else [None] * 3

        if site.form is Form.EAGER:
            return by_name(
                site, dict(zip(_LEARNED, backward(*(name in wanted for name in _LEARNED)), strict=True))
            )
        found = dict(zip(_LEARNED, backward(False, "weight" in wanted, "bias" in wanted), strict=True))
        return by_name(site, {**found, "input": backward("input" in wanted, False, False)[0]})

    return Linearised(result, pull_back)


@derivative("rms_norm.default")
def _rms_norm(site: Site) -> Linearised | None:
    if not is_plain(site):
        return None
    if is_fused_rms_norm(site.call):
        return _fused_rms_norm(site)
    if site.form is Form.EAGER:
        return None
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    value, weight = site.call.inputs[0], named["weight"]
    wide, first = torch.promote_types(value.dtype, torch.float32), value.ndim - len(named["normalized_shape"])
    row, eps = list(range(first, value.ndim)), torch.finfo(wide).eps if named["eps"] is None else named["eps"]

    def row_mean(left: fx.Node, right: fx.Node) -> fx.Node:
        return emit.one(aten.mean.dim, emit(aten.mul.Tensor, left, right), row, True)

    def pull_back(gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        source, found = emit.cast(named["input"], wide), {}
        scale = emit(aten.rsqrt.default, emit(aten.add.Tensor, row_mean(source, source), eps))
        unit, gradient = emit(aten.mul.Tensor, source, scale), emit.cast(gradients[0], wide)
        if "weight" in wanted:
            each = emit(aten.mul.Tensor, gradient, unit)
            found["weight"] = emit(aten.sum.dim_IntList, each, list(range(first))) if first else each
        gradient = gradient if weight is None else emit(aten.mul.Tensor, gradient, weight)
        across = emit(aten.addcmul.default, gradient, unit, row_mean(gradient, unit), value=-1)
        return by_name(site, {**found, "input": emit(aten.mul.Tensor, across, scale)})

    return Linearised(site.forward(), pull_back)


def _fused_rms_norm(site: Site) -> Linearised:
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    source, shape, weight = named["input"], named["normalized_shape"], named["weight"]
    result, scale = emit(aten._fused_rms_norm.default, source, shape, weight, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        def backward(*mask: bool) -> Any:
            arguments = gradients[0], source, shape, scale, weight, list(mask)
            return emit(aten._fused_rms_norm_backward.default, *arguments) if any(mask) else [None] * 2

        if site.form is Form.EAGER:
            both = backward("input" in wanted, "weight" in wanted)
            return by_name(site, {"input": both[0], "weight": both[1]})
        found = {"weight": backward(False, "weight" in wanted)[1]}
        return by_name(site, {**found, "input": backward("input" in wanted, False)[0]})

    return Linearised(result, pull_back)


def batch_moments(emit: Emitter, source: fx.Node, per_sample: bool) -> tuple[fx.Node, fx.Node]:
    """The biased variance and the mean, in float32 or wider. The shape is (N, C) per sample, else (C,)."""
    return _moments(emit, source, emit.value(source).shape[1] if per_sample else None)


def _moments(emit: Emitter, source: fx.Node, groups: int | None) -> tuple[fx.Node, fx.Node]:
    variance, mean = emit(ours.norm_moments.default, source, groups)
    return variance, mean


@derivative("batch_norm.default instance_norm.default group_norm.default")
def _channel_norm(site: Site) -> Linearised | None:
    named, shape = site.named, site.call.inputs[0].shape
    if not is_plain(site) or wanted_names(site) - set(_LEARNED):
        return None
    own = named.get("training", named.get("use_input_stats", True))
    if site.form is Form.EAGER:
        return _eager_group_norm(site) if "num_groups" in named else _eager_batch_norm(site, own)
    if not own:
        return _with_given_moments(site)
    if named.get("running_mean") is not None or named.get("running_var") is not None:
        return None
    groups = None if "training" in named else named.get("num_groups", shape[1])
    return _with_own_moments(site, groups, math.prod(shape[2:]) * (shape[0] if groups is None else 1))


def _parameter_gradients(emit: Emitter, sums: Sequence[fx.Node]) -> dict[str, fx.Node]:
    def total(each: fx.Node) -> fx.Node:
        return emit.one(aten.sum.dim_IntList, each, [0]) if emit.value(each).ndim == 2 else each

    return {"weight": total(sums[0]), "bias": total(sums[1])}


def _with_own_moments(site: Site, groups: int | None, count: int) -> Linearised:
    emit, named = site.emit, site.named
    source, weight, eps = named["input"], named["weight"], named["eps"]
    moments = _moments(emit, source, groups)
    result = emit(ours.normalise.default, source, *moments, weight, named["bias"], eps)

    def pull_back(gradients: Gradients) -> Gradients:
        shared = gradients[0], source, *moments
        sums = emit(ours.norm_sums.default, *shared, eps)
        found = _parameter_gradients(emit, sums)
        found["input"] = emit(ours.norm_input_gradient.default, *shared, weight, *sums, count, eps)
        return by_name(site, found)

    return Linearised(_laid_out(site, result), pull_back)


def _with_given_moments(site: Site) -> Linearised:
    emit, named = site.emit, site.named
    source, variance, mean, eps = (named[name] for name in ("input", "running_var", "running_mean", "eps"))

    def pull_back(gradients: Gradients) -> Gradients:
        sums = emit(ours.norm_sums.default, gradients[0], source, variance, mean, eps)
        found, zero = _parameter_gradients(emit, sums), emit(aten.zeros_like.default, mean)
        found["input"] = emit(
            ours.normalise.default, gradients[0], variance, zero, named["weight"], None, eps
        )
        return by_name(site, found)

    result = emit(ours.normalise.default, source, variance, mean, named["weight"], named["bias"], eps)
    return Linearised(_laid_out(site, result), pull_back)


def _dense(emit: Emitter, node: fx.Node | None, channels_last: bool) -> fx.Node:
    assert node is not None
    value = emit.value(node)
    order = [0, *range(2, value.ndim), 1] if channels_last else None
    return node if has_strides(value, dense_strides(value.shape, order)) else emit.copy(node, order)


def _eager_batch_norm(site: Site, training: bool) -> Linearised:
    """Instance norm is a batch norm of one sample, made of all the samples' channels."""
    emit, named, value = site.emit, site.named, site.call.inputs[0]
    source, shape = named["input"], value.shape
    names = "weight", "bias", *(() if training else ("running_mean", "running_var"))
    vectors = [*(named[name] for name in names), None, None][:4]
    if "use_input_stats" in named:
        shape = (1, shape[0] * shape[1], *shape[2:])
        source = emit.reshape(_dense(emit, source, False), shape)
        vectors = [each and emit(aten.repeat.default, each, [value.shape[0]]) for each in vectors]
    elif value.device.type == "cuda":
        source = _dense(emit, source, is_channels_last(value))  # cuDNN saves the copy that it is given.
    result, *saved = emit(aten.native_batch_norm.default, source, *vectors, training, 0.0, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        arguments = emit.reshape(gradients[0], shape), source, vectors[0], *vectors[2:], *saved, training
        mask = [name in wanted_names(site) for name in _LEARNED]
        spread, *totals = emit(aten.native_batch_norm_backward.default, *arguments, named["eps"], mask)
        if shape != value.shape:
            totals = [t and emit(aten.sum.dim_IntList, emit.reshape(t, value.shape[:2]), [0]) for t in totals]
        found = spread and emit.reshape(spread, value.shape), *totals
        return by_name(site, dict(zip(_LEARNED, found, strict=True)))

    return Linearised(emit.reshape(result, value.shape), pull_back)


def _eager_group_norm(site: Site) -> Linearised:
    emit, named, value = site.emit, site.named, site.call.inputs[0]
    last = value.device.type == "cpu" and is_channels_last(value)
    source, weight = _dense(emit, named["input"], last), named["weight"]
    sizes = *value.shape[:2], math.prod(value.shape[2:]), named["num_groups"]
    result, *saved = emit(aten.native_group_norm.default, source, weight, named["bias"], *sizes, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        mask, gradient = [name in wanted_names(site) for name in _LEARNED], _dense(emit, gradients[0], last)
        found = emit(aten.native_group_norm_backward.default, gradient, source, *saved, weight, *sizes, mask)
        return by_name(site, dict(zip(_LEARNED, found, strict=True)))

    return Linearised(result, pull_back)
