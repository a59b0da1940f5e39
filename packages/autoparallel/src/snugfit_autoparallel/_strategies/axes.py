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
_PRODUCTS = {getattr(aten, name).default for name in ("matmul", "mm", "bmm", "mv", "dot", "einsum", "linear")}
# Each shard has a generator of its own, so these divide as they do when they draw nothing.
_WITHOUT_DRAWS: dict[Any, dict[str, Any]] = {
    aten.dropout.default: {"train": False},
    aten.scaled_dot_product_attention.default: {"dropout_p": 0.0},
}
SIZE_ARGUMENTS = {
    aten.reshape.default: "shape",
    aten.expand.default: "size",
    aten.full.default: "size",
    aten.empty.memory_format: "size",
}
"""These are given the shape of the local result, whichever axes are split."""


def axes_of(call: OpCall) -> Sequence[Axis] | None:
    """None for an operator with no rule."""
    named = call.named()
    if is_batch_norm_in_training(call):
        return list(_batch_norm(call))
    if named.get("scale_grad_by_freq"):  # Its gradient depends on all of the indices.
        return ()
    if call.op in _WITHOUT_DRAWS:
        call = OpCall(call.op, *positional(call.op, named | _WITHOUT_DRAWS[call.op]))
    shared = manager().hook.snugfit_axis_rules(call=call)
    if shared is None:
        return None
    if call.op in _PRODUCTS:
        shared = [replace(each, apply=None, reduction=None) if each.reduction else each for each in shared]
    own = _SUMMED[call.op](call) if call.op in _SUMMED else ()
    return [each for each in (*shared, *own) if _is_usable(each)]


def is_batch_norm_in_training(call: OpCall) -> bool:
    return call.op is aten.batch_norm.default and bool(call["training"])


def is_summed(axis: Axis) -> bool:
    return axis.output is None and axis.reduction is None


def _is_usable(axis: Axis) -> bool:
    """A shard is one block of a dimension, with no halo, and its partial results are added."""
    is_block = all(place is None or place.outer == 1 for place in (*axis.inputs, axis.output))
    return axis.size > 1 and axis.halo is None and is_block and (axis.reduction is None or _adds(axis))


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


_SUMMED: dict[Any, Callable[[OpCall], Iterator[Axis]]] = {
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten.embedding.default: _vocabulary,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
}
