"""Losses as a term for each row, then a sum. A mean's divisor is found from the labels alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.infer import infer
from snugfit._graph.values import positional
from snugfit_meta_prop._derivatives.chain import Chain
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


@derivative("mse_loss.default smooth_l1_loss.default huber_loss.default binary_cross_entropy.default")
def _elementwise(site: Site) -> Linearised | None:
    if site.form is Form.EAGER or site.call["reduction"] == _NONE or any(site.wanted[2:]):
        return None
    chain = Chain(site)
    args, kwargs = positional(site.call.op, {**chain.named, "reduction": _NONE})
    total = aten.mean.default if site.call["reduction"] == _MEAN else aten.sum.default
    return chain.ending_in(chain(total, chain(site.call.op, *args, **kwargs)))


@derivative("log_sigmoid.default")
def _log_sigmoid(site: Site) -> Linearised | None:
    """Torch's own backward kernel reads a buffer that only the CPU fills."""

    def pull_back(cotangents: Gradients) -> Gradients:
        slope = site.emit(aten.sigmoid.default, site.emit(aten.neg.default, *site.inputs))
        return [site.emit.one(aten.mul.Tensor, cotangents[0], slope)]

    return None if site.form is Form.EAGER else Linearised(site.forward(), pull_back)


@derivative("cross_entropy_loss.default nll_loss_nd.default nll_loss.default")
def _classification(site: Site) -> Linearised | None:
    scores, target = site.call.inputs[:2]
    if site.form is Form.EAGER or scores.ndim < 2 or not scores.numel or any(site.wanted[2:]):
        return None
    chain, output = Chain(site), infer(site.call).output
    terms = _soft_terms if target.dtype.is_floating_point else _hard_terms
    rows, divisor = terms(chain, site.emit, torch.promote_types(output.dtype, torch.float32))
    if site.call["reduction"] == _NONE:
        return chain.ending_in(
            chain.cast(chain(aten.reshape.default, rows, list(output.shape)), output.dtype)
        )
    total = chain(aten.sum.default, rows)
    if site.call["reduction"] == _MEAN:
        total = chain(aten.div.Tensor, total, divisor)
    return chain.ending_in(chain.cast(total, output.dtype))


def _over_classes(chain: Chain, emit: Emitter, terms: fx.Node, wide: torch.dtype) -> fx.Node:
    """The weighted sum along dimension 1, which is kept."""
    if (weight := chain.named["weight"]) is not None:
        shape = emit.value(terms).shape
        terms = chain(aten.mul.Tensor, terms, emit.reshape(weight, [shape[1], *[1] * (len(shape) - 2)]))
    return chain(aten.sum.dim_IntList, terms, [1], True, dtype=wide)


def _soft_terms(chain: Chain, emit: Emitter, wide: torch.dtype) -> tuple[fx.Node, Any]:
    scores, target, smoothing = (chain.named[name] for name in ("self", "target", "label_smoothing"))
    value = emit.value(scores)
    if smoothing:
        target = chain(aten.mul.Tensor, target, 1 - smoothing)
        target = chain(aten.add.Tensor, target, smoothing / value.shape[1])
    terms = chain(aten.mul.Tensor, chain(aten.log_softmax.int, scores, 1), target)
    return chain(aten.neg.default, _over_classes(chain, emit, terms, wide)), value.numel // value.shape[1]


def _logsumexp(emit: Emitter, scores: fx.Node, wider: torch.dtype) -> Linearised:
    """Along dimension 1. Rounding it to the scores' dtype would put one error into a whole row's gradient."""
    result, dtype = (
        emit(aten.logsumexp.default, emit.cast(scores, wider), [1], True),
        emit.value(scores).dtype,
    )

    def pull_back(cotangents: Gradients) -> Gradients:
        rounded = emit.cast(result, dtype)
        correction = emit(aten.exp.default, emit(aten.sub.Tensor, rounded, result))
        factor = emit.cast(emit(aten.mul.Tensor, cotangents[0], correction), dtype)
        weights = emit(aten.exp.default, emit(aten.sub.Tensor, scores, rounded))
        return [emit.one(aten.mul.Tensor, weights, factor)]

    return Linearised(result, pull_back)


def _hard_terms(chain: Chain, emit: Emitter, wide: torch.dtype) -> tuple[fx.Node, Any]:
    named, scores = chain.named, chain.named["self"]
    value, smoothing, weight = emit.value(scores), named.get("label_smoothing"), named["weight"]
    target = emit.reshape(emit.cast(named["target"], torch.int64), [value.shape[0], 1, *value.shape[2:]])
    ignored = emit(aten.eq.Scalar, target, named["ignore_index"])
    classes = emit(aten.masked_fill.Scalar, target, ignored, 0)
    counts = emit(aten.logical_not.default, ignored)
    if weight is not None:
        counts = emit(aten.mul.Tensor, emit.cast(emit(aten.index.Tensor, weight, [classes]), wide), counts)
    divisor = emit(aten.sum.default, counts, dtype=wide)
    if smoothing == 0 and value.ndim == 2 and value.stride[0] < value.stride[1]:
        # Transposed scores are made a class at a time. With a logsumexp, both passes divide along that axis.
        scores = chain.cast(scores, wide)
        picked = chain(aten.gather.default, scores, 1, classes)
        total = chain.step([scores], _logsumexp(emit, scores, wide if wide != value.dtype else torch.float64))
        rows = chain.cast(chain(aten.sub.Tensor, total, picked), wide)
    else:
        scores = scores if smoothing is None else chain(aten.log_softmax.int, scores, 1)
        rows = chain(aten.neg.default, chain.cast(chain(aten.gather.default, scores, 1, classes), wide))
    if weight is not None:
        rows = chain(aten.mul.Tensor, rows, counts)
    if smoothing:
        spread = chain(aten.mul.Tensor, _over_classes(chain, emit, scores, wide), smoothing / value.shape[1])
        rows = chain(aten.sub.Tensor, chain(aten.mul.Tensor, rows, 1 - smoothing), spread)
    # Filling, unlike multiplying, also clears the infinite cotangent of a mean of no rows.
    return chain(aten.masked_fill.Scalar, rows, ignored, 0), divisor
