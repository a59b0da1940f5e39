"""The axes along which a call can be spread over devices: the shared rules', and sharding's own.

An axis with no output and no reduction is *summed*: each piece's result is a summand of the whole result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from snugfit.internal.backends import CONVOLUTIONS
from snugfit.internal.operators import Emit, positional
from snugfit.internal.plugins import manager
from snugfit.plugin import Along, Axis, OpCall, Part

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_SAMPLE_NORMS = aten.group_norm.default, aten.instance_norm.default
_PRODUCTS = {getattr(aten, name).default for name in ("matmul", "mm", "bmm", "mv", "dot", "einsum", "linear")}
# Each shard has a generator of its own, so these divide as they do when they draw nothing.
_WITHOUT_DRAWS: dict[Any, dict[str, Any]] = {
    aten.dropout.default: {"train": False},
    _ATTENTION: {"dropout_p": 0.0},
}
SIZE_ARGUMENTS = {
    aten.reshape.default: "shape",
    aten.expand.default: "size",
    aten.full.default: "size",
    aten.empty.memory_format: "size",
}
"""These are given the shape of the local result, whichever axes are split."""


def axes_of(call: OpCall, devices: int) -> Sequence[Axis] | None:
    """None for an operator with no rule. Images are split in space only if there are too few to go round."""
    named = call.named()
    if is_batch_norm_in_training(call):
        return list(_batch_norm(call))
    if named.get("scale_grad_by_freq"):  # Its gradient depends on all of the indices.
        return ()
    own = list(_OWN[call.op](call)) if call.op in _OWN else []
    if call.op in _WITHOUT_DRAWS:
        call = OpCall(call.op, *positional(call.op, named | _WITHOUT_DRAWS[call.op]))
    shared = manager().hook.snugfit_axis_rules(call=call)
    if shared is None:
        return None
    if call.op in _PRODUCTS:
        shared = [replace(each, apply=None, reduction=None) if each.reduction else each for each in shared]
    found = [_adapted(call, each) for each in (*shared, *own)]
    has_enough = bool(call.inputs) and call.inputs[0].shape[:1] >= (devices,)
    return [x for x in found if _is_usable(x) and not (has_enough and (x.halo or is_over_space(call, x)))]


def divides_a_norm(call: OpCall, axis: Axis) -> bool:
    """Its pieces exchange statistics. Those of a batch norm's channels do so for the running ones."""
    return is_batch_norm_in_training(call) or is_over_space(call, axis)


def shares_statistics(call: OpCall, axis: Axis) -> bool:
    """Its pieces add up a norm's statistics in both passes, and with them the parameters' gradients."""
    return divides_a_norm(call, axis) and axis.output != Along(1)


def is_over_space(call: OpCall, axis: Axis) -> bool:
    """It divides what a group or instance norm takes its statistics over."""
    return call.op in _SAMPLE_NORMS and axis.output is not None and axis.output.dim > 1


def by_ring(emit: Emit, named: dict[str, Any], part: Part) -> Any:
    """Marks the axis of attention's queries and keys together."""
    raise NotImplementedError("it needs the other ranks")


def _adapted(call: OpCall, axis: Axis) -> Axis:
    if call.op in CONVOLUTIONS and axis.halo:
        return replace(axis, apply=None)  # That one has no derivative.
    if "upsample" in call.op.name() and axis.output and axis.output.inner > 1:
        return replace(axis, halo=axis.halo or (0, 0))  # Its rows may then cross the edges of uneven shards.
    if call.op is _ATTENTION and axis.positional:
        return replace(axis, apply=_causal_queries)
    return axis


def _causal_queries(emit: Emit, named: dict[str, Any], part: Part) -> Any:
    """With all the keys, so that every rank's call is as large."""
    key = named["key"]
    rows, columns = (emit(aten.arange.start, *x, device=key.device) for x in (part[:2], (0, key.shape[-2])))
    mask = emit(aten.le.Tensor, columns, emit(aten.unsqueeze.default, rows, 1))
    args, kwargs = positional(_ATTENTION, named | {"attn_mask": mask, "is_causal": False})
    return emit(_ATTENTION, *args, **kwargs)


def is_batch_norm_in_training(call: OpCall) -> bool:
    return call.op is aten.batch_norm.default and bool(call["training"])


def is_summed(axis: Axis) -> bool:
    return axis.output is None and axis.reduction is None


def _is_usable(axis: Axis) -> bool:
    """A shard is one block of a dimension. Only the first input has a halo, and partial results are added."""
    is_block = all(place is None or place.outer == 1 for place in (*axis.inputs, axis.output))
    if axis.halo and (axis.reduction or not axis.inputs[0] or any(axis.inputs[1:])):
        return False
    return axis.size > 1 and is_block and (axis.reduction is None or _adds(axis))


def _adds(axis: Axis) -> bool:
    assert axis.reduction is not None
    totals, pieces = ([object() for _ in axis.reduction.state] for _ in range(2))
    calls: list[Any] = []
    try:
        axis.reduction.merge(lambda *args, **kwargs: calls.append((*args, *kwargs)), totals, pieces)
    except (TypeError, AttributeError, ValueError):
        return False
    return axis.reduction.initial_input is None and calls == [
        (aten.add_.Tensor, *pair) for pair in zip(totals, pieces, strict=True)
    ]


def _batch_norm(call: OpCall) -> Iterator[Axis]:
    """Every rank keeps all of the running statistics."""
    names = [name for name in ("weight", "bias", "running_mean", "running_var") if call[name] is not None]
    for dim, size in enumerate(call.inputs[0].shape):
        others = [Along(0) if dim == 1 and "running" not in name else None for name in names]
        if size > 1:
            yield Axis(size, [Along(dim), *others], Along(dim))


def _adding_once(call: OpCall, size: int, inputs: Sequence[Along | None], addend: str) -> Axis:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        # A product with 0 would turn a mask's infinities into NaN.
        is_first = emit(aten.full.default, [], part.start == 0, dtype=torch.bool, device=call[addend].device)
        once = emit(aten.where.ScalarOther, is_first, named[addend], 0)
        args, kwargs = positional(call.op, named | {addend: once})
        return emit(call.op, *args, **kwargs)

    return Axis(size, inputs[: len(call.inputs)], None, None if call[addend] is None else apply)


def _linear(call: OpCall) -> Iterator[Axis]:
    source, weight, *bias = call.inputs
    if bias and weight.ndim == 2:
        yield _adding_once(call, weight.shape[1], [Along(source.ndim - 1), Along(1), None], "bias")


def _addmm(call: OpCall) -> Iterator[Axis]:
    left = call.inputs[1]
    yield _adding_once(call, left.shape[-1], [None, Along(left.ndim - 1), Along(left.ndim - 2)], "self")


def _convolution(call: OpCall) -> Iterator[Axis]:
    image, weight = call.inputs[:2]
    channel = image.ndim - weight.ndim + 1
    transposed = "transpose" in call.op.name() or call.named().get("transposed")
    if call["groups"] == 1:
        inputs = [Along(channel), Along(0 if transposed else 1), None]
        yield _adding_once(call, image.shape[channel], inputs, "bias")


def _vocabulary(call: OpCall) -> Iterator[Axis]:
    table, padding = call.inputs[0], call["padding_idx"]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        shifted = emit(aten.sub.Tensor, named["indices"], part.start)
        inside = emit(aten.clamp.default, shifted, 0, part.stop - part.start - 1)
        own = padding - part.start if part.start <= padding < part.stop else -1
        rows = emit(call.op, named["weight"], inside, own)
        # Looking the zeros up raises for an index that is out of bounds, as the whole call would.
        blank = emit(aten.full.default, [table.shape[0], 1], 0, dtype=table.dtype, device=table.device)
        is_mine = emit(aten.unsqueeze.default, emit(aten.eq.Tensor, inside, shifted), -1)
        return emit(aten.where.self, is_mine, rows, emit(call.op, blank, named["indices"]))

    yield Axis(table.shape[0], [Along(0), None], None, apply, positional=True)


def _space(call: OpCall) -> Iterator[Axis]:
    if call.named().get("running_mean") is None:
        for dim, size in list(enumerate(call.inputs[0].shape))[2:]:
            yield Axis(size, [Along(dim), *[None] * (len(call.inputs) - 1)], Along(dim))


def _queries_and_keys(call: OpCall) -> Iterator[Axis]:
    """The statistics that are merged are in float32, and the kernels have no dropout."""
    query, key, value, *masks = call.inputs
    is_plain = query.ndim == key.ndim == value.ndim == 4 and key.shape[:3] == value.shape[:3]
    if (
        is_plain
        and query.dtype.itemsize <= 4
        and not call["dropout_p"]
        and query.shape[1] % key.shape[1] == 0
    ):
        rows = [Along(x.ndim - 2) if x.ndim > 1 and x.shape[-2] > 1 else None for x in masks]
        yield Axis(query.shape[2], [*[Along(2)] * 3, *rows], Along(2), by_ring)


_OWN: dict[Any, Callable[[OpCall], Iterator[Axis]]] = {
    _ATTENTION: _queries_and_keys,
    **dict.fromkeys(_SAMPLE_NORMS, _space),
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten.embedding.default: _vocabulary,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
}
