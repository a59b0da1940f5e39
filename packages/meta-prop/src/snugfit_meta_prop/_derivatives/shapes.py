"""Slices, means and squares, whose gradients autograd makes in more passes, or in ones that do not divide."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.infer import infer
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._rules.table import dims_of

aten = torch.ops.aten

# Each join lists its pieces anew, so planning would take quadratic time. This many become one piece.
_MOST_PIECES = 32


@derivative("slice.Tensor")
def _slice(site: Site) -> Linearised | None:
    call, source = site.call, site.call.inputs[0]
    dim = call["dim"] % source.ndim
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(source.shape[dim])
    if site.form is Form.EAGER or step != 1 or stop <= start or not source.numel:
        return None
    widths = [*[0, 0] * (source.ndim - 1 - dim), start, source.shape[dim] - stop]

    def pull_back(cotangents: Gradients) -> Gradients:
        if cotangents[0] is None or not any(widths):
            return cotangents
        return [site.emit.one(aten.constant_pad_nd.default, cotangents[0], widths)]

    return Linearised(site.forward(), pull_back)


@derivative("select.int")
def _select(site: Site) -> Linearised | None:
    """As a slice of one, so that the steps of a recurrence have their gradients joined."""
    emit, call, shape = site.emit, site.call, site.call.inputs[0].shape
    if site.form is Form.EAGER or not call.inputs[0].numel:
        return None
    dim = call["dim"] % len(shape)
    start = call["index"] % shape[dim]
    widths = [*[0, 0] * (len(shape) - 1 - dim), start, shape[dim] - start - 1]

    def pull_back(cotangents: Gradients) -> Gradients:
        piece = cotangents[0] and emit.reshape(cotangents[0], [*shape[:dim], 1, *shape[dim + 1 :]])
        return [emit.one(aten.constant_pad_nd.default, piece, widths) if piece and any(widths) else piece]

    return Linearised(site.forward(), pull_back)


_WRITTEN_PARTS = {
    aten.slice_scatter.default: (aten.slice.Tensor, ("dim", "start", "end", "step")),
    aten.select_scatter.default: (aten.select.int, ("dim", "index")),
}


@derivative(_WRITTEN_PARTS)
def _complex_scatter(site: Site) -> Linearised | None:
    """Autograd refuses these for complex numbers, but takes the write through a view that each stands for."""
    if not site.call.inputs[0].dtype.is_complex:
        return None
    emit, (view, names) = site.emit, _WRITTEN_PARTS[site.call.op]
    place = [site.call[name] for name in names]

    def pull_back(cotangents: Gradients) -> Gradients:
        written = emit.one(view, cotangents[0], *place)
        rest = emit.one(site.call.op, cotangents[0], emit(aten.zeros_like.default, written), *place)
        return [each if wanted else None for each, wanted in zip((rest, written), site.wanted, strict=True)]

    return Linearised(site.forward(), pull_back)


class _Padded(NamedTuple):
    """Tensors side by side along one dimension, between zeros. `widths` is `constant_pad_nd`'s argument."""

    widths: list[int]
    pieces: list[fx.Node]


def _as_padded(emit: Emitter, node: fx.Node) -> _Padded | None:
    if node.target is not aten.constant_pad_nd.default or len(node.args) != 2 or node.kwargs:
        return None
    source, widths = cast(tuple[Any, list[int]], node.args)
    if not widths or any(widths[:-2]) or min(widths) < 0:
        return None
    joined = source.target is aten.cat.default and source.args[1:] == (-len(widths) // 2,)
    pieces = list(source.args[0]) if joined else [source]
    return _Padded(list(widths), pieces if len(pieces) < _MOST_PIECES else [source])


def added(emit: Emitter, total: fx.Node, gradient: fx.Node) -> fx.Node:
    """The sum of two gradients of one tensor. Those of adjacent slices, as from `split`, are joined."""
    first, second = _as_padded(emit, total), _as_padded(emit, gradient)
    if first and second and len(first.widths) == len(second.widths):
        (first, second), dim = sorted((first, second), key=lambda each: each.widths), -len(first.widths) // 2
        if first.widths[-1] + second.widths[-2] == emit.value(total).shape[dim]:
            joined = emit.one(aten.cat.default, [*first.pieces, *second.pieces], dim)
            widths = [*first.widths[:-1], second.widths[-1]]
            return emit.one(aten.constant_pad_nd.default, joined, widths) if any(widths) else joined
    return emit.one(aten.add.Tensor, total, gradient)


@derivative("mean.default mean.dim")
def _mean(site: Site) -> Linearised | None:
    """The cotangent is divided before it is expanded, so that the gradient is a view."""
    emit, source, output = site.emit, site.call.inputs[0], infer(site.call).output
    if site.form is Form.EAGER or not source.numel or source.dtype.is_complex != output.dtype.is_complex:
        return None
    dims = dims_of(site.named.get("dim"), source.ndim)

    def pull_back(cotangents: Gradients) -> Gradients:
        share = emit.cast(emit(aten.div.Tensor, cotangents[0], source.numel // output.numel), source.dtype)
        kept = emit.reshape(share, [1 if dim in dims else size for dim, size in enumerate(source.shape)])
        return [emit.one(aten.expand.default, kept, list(source.shape))]

    return Linearised(site.forward(), pull_back)


@derivative("pow.Tensor_Scalar square.default")
def _square(site: Site) -> Linearised | None:
    """After a sum or a mean the cotangent is expanded, and doubling it first leaves one pass."""
    emit, exponent = site.emit, site.named.get("exponent", 2)
    if site.form is Form.EAGER or exponent != 2 or not infer(site.call).output.dtype.is_floating_point:
        return None

    def pull_back(cotangents: Gradients) -> Gradients:
        (cotangent,), (source,) = cotangents, site.inputs
        if cotangent is not None and cotangent.target is aten.expand.default:
            doubled = emit(aten.mul.Tensor, cast(fx.Node, cotangent.args[0]), 2)
            return [emit.one(aten.mul.Tensor, source, doubled)]
        return [emit.one(aten.mul.Tensor, emit(aten.mul.Tensor, source, 2), cotangent)]

    return Linearised(site.forward(), pull_back)
