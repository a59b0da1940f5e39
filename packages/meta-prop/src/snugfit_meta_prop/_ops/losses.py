"""Losses, as a term for each row and then a sum. A mean's divisor is found from the labels alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import HALF, is_contiguous
from snugfit.internal.operators import Emit, infer, positional
from snugfit.internal.sizes import common_shape
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._derivatives.chain import Composition
from snugfit_meta_prop._tables.axes import add_into, again, broadcast, pointwise, rule
from snugfit_meta_prop._tables.costs import (
    BEYOND_TRACED,
    TEMPORARIES,
    Guess,
    Outputs,
    copies,
    is_on_cpu,
    perhaps,
    wide_itemsize,
)
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


@rule("mse_loss_backward.default smooth_l1_loss_backward.default huber_loss_backward.default")
@rule("binary_cross_entropy_backward.default")
def _unreduced_loss_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return pointwise(call, output) if call["reduction"] == 0 else iter(())


_NONE, _MEAN = 0, 1


def _totalled(
    call: OpCall,
    output: TensorMetadata,
    size: int,
    inputs: Sequence[Along | None],
    divisor: int | Callable[[Emit, dict[str, Any]], Any],
) -> Axis:
    """`divisor` is that of a mean: a count, or a function that gives each row's weight."""
    wide = torch.float32 if output.dtype in HALF else output.dtype
    mean = call["reduction"] == _MEAN

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        rows = [again(emit, call.op, named, reduction=_NONE)]
        if mean and callable(divisor):
            rows.append(divisor(emit, named))
        return tuple(emit(aten.sum.default, each, dtype=wide) for each in rows)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        total = (
            emit(aten.div.Tensor, state[0], state[1] if callable(divisor) else divisor) if mean else state[0]
        )
        return emit(aten._to_copy.default, total, dtype=output.dtype)

    state = [(output._replace(dtype=torch.float64), 0.0)] * (1 + (mean and callable(divisor)))
    return Axis(size, inputs, None, apply, Reduction(state, add_into, finish))


@rule("cross_entropy_loss.default nll_loss_nd.default nll_loss.default")
def _classification_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    scores, target, *weight = call.inputs
    soft = target.dtype.is_floating_point

    def row_weights(emit: Emit, named: dict[str, Any]) -> Any:
        counted = emit(aten.ne.Scalar, named["target"], named["ignore_index"])
        if not weight:
            return counted
        classes = emit(
            aten._to_copy.default, emit(aten.mul.Tensor, named["target"], counted), dtype=torch.int64
        )
        return emit(aten.mul.Tensor, emit(aten.index.Tensor, named["weight"], [classes]), counted)

    if scores.ndim < 2:
        return
    for at, dim in enumerate((0, *range(2, scores.ndim))):
        inputs = [Along(dim), Along(dim if soft else at), *[None] * len(weight)]
        if call["reduction"] == _NONE:
            yield Axis(scores.shape[dim], inputs, Along(at))
        else:
            divisor = scores.numel // scores.shape[1] if soft else row_weights
            yield _totalled(call, output, scores.shape[dim], inputs, divisor)


@rule("mse_loss.default l1_loss.default smooth_l1_loss.default huber_loss.default kl_div.default")
@rule("binary_cross_entropy.default binary_cross_entropy_with_logits.default")
def _elementwise_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    if call["reduction"] == _NONE:
        yield from pointwise(call, output)
        return
    shape = common_shape(*(tensor.shape for tensor in call.inputs))
    for dim, size in enumerate(shape if math.prod(shape) else ()):
        inputs = [broadcast(tensor, dim - len(shape)) for tensor in call.inputs]
        yield _totalled(call, output, size, inputs, math.prod(shape))


@entry(
    TEMPORARIES, "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
def _elementwise_loss_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    whole = max(tensor.numel for tensor in call.inputs) * wide_itemsize(outputs[0])
    output, name = outputs[0], call.op.name()
    if len({tensor.dtype for tensor in call.inputs}) > 1:
        return [Guess(whole)] * 4
    is_reduced = call["reduction"] != 0
    staging = [min(whole // 4, 1 << 22) + 512] * (output.device.type == "cuda")
    # The losses of single elements are kept apart from the result only if the result is smaller.
    each = [whole // wide_itemsize(output) * output.dtype.itemsize] * is_reduced
    if "logits" in name:  # Its `log_sigmoid` has a second result, and wants a contiguous input.
        more = 1 + (not is_reduced or output.dtype in HALF) + (len(call.inputs) > 2)
        return [*each, *perhaps([*[whole] * more, *copies(call.inputs[:1]), *staging])]
    widened = [whole] * (is_reduced and output.dtype in HALF)
    return [*each, *perhaps([*widened, *staging])]


@entry(TEMPORARIES, "nll_loss_backward.default nll_loss2d_backward.default")
def _nll_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The scores give only their shape, but CUDA may copy them too."""
    return copies([call.inputs[0], *call.inputs[2:]]) + perhaps(copies(call.inputs[1:2])) * (
        not is_on_cpu(outputs)
    )


@entry(TEMPORARIES, "mse_loss_backward.default smooth_l1_loss_backward.default huber_loss_backward.default")
@entry(TEMPORARIES, "binary_cross_entropy_backward.default")
def _loss_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    common = max(each.dtype.itemsize for each in call.inputs)
    mixed = len({each.dtype for each in call.inputs}) > 1
    return [outputs[0].numel * common] * 3 * mixed


@entry(BEYOND_TRACED, "mse_loss smooth_l1_loss huber_loss cross_entropy_loss")
def _turned_beyond_traced(call: OpCall, largest: TensorMetadata) -> int:
    """The gradient is made contiguous, and is then laid out as its input."""
    has_soft_labels = call.inputs[0].shape == call.inputs[1].shape
    return largest.nbytes * (has_soft_labels and not all(map(is_contiguous, call.inputs)))


@derivative("mse_loss.default smooth_l1_loss.default huber_loss.default binary_cross_entropy.default")
def _elementwise_derivative(site: Site) -> Linearised | None:
    if site.form is Form.EAGER or site.call["reduction"] == _NONE or any(site.wanted[2:]):
        return None
    chain = Composition(site)
    args, kwargs = positional(site.call.op, {**chain.named, "reduction": _NONE})
    total = aten.mean.default if site.call["reduction"] == _MEAN else aten.sum.default
    return chain.ending_in(chain(total, chain(site.call.op, *args, **kwargs)))


@derivative("cross_entropy_loss.default nll_loss_nd.default nll_loss.default")
def _classification_derivative(site: Site) -> Linearised | None:
    scores, target = site.call.inputs[:2]
    if site.form is Form.EAGER or scores.ndim < 2 or not scores.numel or any(site.wanted[2:]):
        return None
    chain, output = Composition(site), infer(site.call).output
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


def _over_classes(chain: Composition, emit: Emitter, terms: fx.Node, wide: torch.dtype) -> fx.Node:
    """The weighted sum along dimension 1, which is kept."""
    if (weight := chain.named["weight"]) is not None:
        shape = emit.value(terms).shape
        terms = chain(aten.mul.Tensor, terms, emit.reshape(weight, [shape[1], *[1] * (len(shape) - 2)]))
    return chain(aten.sum.dim_IntList, terms, [1], True, dtype=wide)


def _soft_terms(chain: Composition, emit: Emitter, wide: torch.dtype) -> tuple[fx.Node, Any]:
    scores, target, smoothing = (chain.named[name] for name in ("self", "target", "label_smoothing"))
    value = emit.value(scores)
    if smoothing:
        target = chain(aten.mul.Tensor, target, 1 - smoothing)
        target = chain(aten.add.Tensor, target, smoothing / value.shape[1])
    terms = chain(aten.mul.Tensor, chain(aten.log_softmax.int, scores, 1), target)
    return chain(aten.neg.default, _over_classes(chain, emit, terms, wide)), value.numel // value.shape[1]


def _logsumexp(emit: Emitter, scores: fx.Node, wider: torch.dtype) -> Linearised:
    """Along dimension 1. Rounding it to the scores' dtype would put one error into a whole row's gradient."""
    result = emit(aten.logsumexp.default, emit.cast(scores, wider), [1], True)
    dtype = emit.value(scores).dtype

    def pull_back(cotangents: Gradients) -> Gradients:
        rounded = emit.cast(result, dtype)
        correction = emit(aten.exp.default, emit(aten.sub.Tensor, rounded, result))
        factor = emit.cast(emit(aten.mul.Tensor, cotangents[0], correction), dtype)
        weights = emit(aten.exp.default, emit(aten.sub.Tensor, scores, rounded))
        return [emit.one(aten.mul.Tensor, weights, factor)]

    return Linearised(result, pull_back)


def _hard_terms(chain: Composition, emit: Emitter, wide: torch.dtype) -> tuple[fx.Node, Any]:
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
