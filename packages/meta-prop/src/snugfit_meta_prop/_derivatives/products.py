"""Matrix products. The gradient of an operand that a batch shares is one product that reduces over it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import fx

from snugfit._graph.emitter import Emitter
from snugfit._graph.infer import infer
from snugfit._graph.values import dense_strides, is_contiguous, memory_order
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._derivatives.spellings import summed_to
from snugfit_meta_prop._derivatives.table import Form, Gradients, Linearised, Site, derivative

aten = torch.ops.aten


def _is_plain(site: Site, matrices: Sequence[TensorMetadata]) -> bool:
    real = all(each.numel and each.dtype.is_floating_point for each in site.call.inputs)
    return site.form is not Form.EAGER and real and all(each.ndim > 1 for each in matrices)


def _whole(site: Site, gradients: Callable[[fx.Node], Gradients]) -> Linearised:
    def pull_back(cotangents: Gradients) -> Gradients:
        return [None] * len(site.wanted) if cotangents[0] is None else gradients(cotangents[0])

    return Linearised(site.forward(), pull_back)


@derivative("linear.default")
def _linear(site: Site) -> Linearised | None:
    emit, (source, weight, *bias) = site.emit, site.inputs
    if not _is_plain(site, site.call.inputs[:2]) or emit.value(weight).ndim != 2:
        return None

    def gradients(cotangent: fx.Node) -> Gradients:
        biases = [summed_to(emit, cotangent, emit.value(each)) if site.wanted[2] else None for each in bias]
        first, second = _of_product(emit, source, emit.transpose(weight), cotangent, site.wanted[:2])
        return [first, second and emit.transpose(second), *biases]

    return _whole(site, gradients)


@derivative("matmul.default mm.default bmm.default")
def _matmul(site: Site) -> Linearised | None:
    left, right = site.inputs
    if not _is_plain(site, site.call.inputs):
        return None
    return _whole(site, lambda cotangent: _of_product(site.emit, left, right, cotangent, site.wanted))


@derivative("addmm.default baddbmm.default")
def _addmm(site: Site) -> Linearised | None:
    emit, (addend, left, right) = site.emit, site.inputs
    if not _is_plain(site, ()):
        return None

    def scaled(node: fx.Node | None, name: str) -> fx.Node | None:
        factor = site.call[name]
        return node if node is None or factor == 1 else emit.one(aten.mul.Tensor, node, factor)

    def gradients(cotangent: fx.Node) -> Gradients:
        first = scaled(summed_to(emit, cotangent, emit.value(addend)) if site.wanted[0] else None, "beta")
        others = _of_product(emit, left, right, cotangent, site.wanted[1:])
        return [first, *(scaled(each, "alpha") for each in others)]

    return _whole(site, gradients)


def _of_product(
    emit: Emitter, left: fx.Node, right: fx.Node, cotangent: fx.Node, wanted: Sequence[bool]
) -> tuple[fx.Node | None, fx.Node | None]:
    source, weight = emit.value(left), emit.value(right)
    if weight.ndim > 2 or source.ndim == 2:
        second = _product(emit, emit.transpose(left), cotangent, weight) if wanted[1] else None
        return _product(emit, cotangent, emit.transpose(right), source) if wanted[0] else None, second
    order = _order_of_rows([emit.value(cotangent), *[source] * wanted[1]])

    def as_matrix(node: fx.Node) -> fx.Node:
        width = emit.value(node).shape[-1]
        return emit.reshape(emit.permute(node, order), [math.prod(source.shape[:-1]), width])

    rows = as_matrix(cotangent)
    second = _product(emit, emit.transpose(as_matrix(left)), rows, weight) if wanted[1] else None
    if not wanted[0]:
        return None, second
    first = emit.reshape(emit(aten.mm.default, rows, emit.transpose(right)), [source.shape[d] for d in order])
    return emit.permute(first, [order.index(dim) for dim in range(source.ndim)]), second


def _order_of_rows(tensors: Sequence[TensorMetadata]) -> list[int]:
    """Rows may be summed in any order. This is the one in which the fewest bytes are copied to merge them."""
    *leading, last = range(tensors[0].ndim)

    def copied(order: list[int]) -> int:
        return sum(
            each.nbytes
            for each in tensors
            if any(
                each.stride[outer] != each.stride[inner] * each.shape[inner]
                for outer, inner in pairwise(dim for dim in order if each.shape[dim] > 1)
            )
        )

    orders = [leading, *([dim for dim in memory_order(each) if dim != last] for each in tensors)]
    return [*min(orders, key=copied), last]


def _product(emit: Emitter, left: fx.Node, right: fx.Node, like: TensorMetadata) -> fx.Node:
    """`left @ right`, summed to the shape of `like`, and by columns if that is."""
    if like.stride[-2] == 1 < like.stride[-1]:
        *batch, rows, columns = like.shape
        turned = like._replace(shape=(*batch, columns, rows), stride=dense_strides((*batch, columns, rows)))
        return emit.transpose(_product(emit, emit.transpose(right), emit.transpose(left), turned))
    first, second = emit.value(left), emit.value(right)
    batch = list(torch.broadcast_shapes(first.shape[:-2], second.shape[:-2]))
    own = [1] * (len(batch) + 2 - like.ndim) + list(like.shape[:-2])
    shared = [dim for dim, size in enumerate(batch) if own[dim] != size]
    unsummed = math.prod(batch) * math.prod(like.shape[-2:])
    if shared and first.shape[:-2] == second.shape[:-2] and unsummed > first.numel + second.numel:
        kept, depth = [dim for dim in range(len(batch)) if dim not in shared], len(batch)

        def merged(node: fx.Node) -> fx.Node:
            """The shared dimensions join the inner one, which is second to last."""
            shape = emit.value(node).shape
            inner = math.prod(shape[dim] for dim in (*shared, depth))
            moved = emit.permute(node, [*kept, *shared, depth, depth + 1])
            return emit.reshape(moved, [*(shape[dim] for dim in kept), inner, shape[-1]])

        product = emit(aten.matmul.default, emit.transpose(merged(emit.transpose(left))), merged(right))
        return emit.reshape(product, like.shape)
    return summed_to(emit, emit(aten.matmul.default if batch else aten.mm.default, left, right), like)


@derivative("cdist.default")
def _distances(site: Site) -> Linearised | None:
    """Only the Euclidean distances that torch finds by a matrix product."""
    emit, call = site.emit, site.call
    mode = call["compute_mode"] or (1 if max(each.shape[-2] for each in call.inputs) > 25 else 2)
    if not _is_plain(site, call.inputs) or call["p"] != 2 or mode != 1:
        return None
    result, (left, right) = site.forward(), site.inputs

    def pulled(points: fx.Node, others: fx.Node, ratio: fx.Node) -> fx.Node:
        pull, total = emit(aten.matmul.default, ratio, others), emit(aten.sum.dim_IntList, ratio, [-1], True)
        gradient = emit(aten.sub.Tensor, emit(aten.mul.Tensor, points, total), pull)
        return summed_to(emit, gradient, emit.value(points))

    def pull_back(cotangents: Gradients) -> Gradients:
        ratio = emit(aten.div.Tensor, cotangents[0], result)
        ratio = emit(aten.masked_fill.Scalar, ratio, emit(aten.eq.Scalar, result, 0), 0)
        second = pulled(right, left, emit.transpose(ratio)) if site.wanted[1] else None
        return [pulled(left, right, ratio) if site.wanted[0] else None, second]

    return Linearised(result, pull_back)


@derivative("_grouped_mm.default")
def _grouped(site: Site) -> Linearised | None:
    """Runs of rows, each with a matrix of its own, as in a mixture of experts."""
    emit, call = site.emit, site.call
    if [each.ndim for each in call.inputs] != [2, 3, 1] or call["offs"] is None or call["out_dtype"]:
        return None
    (source, weights, ends), output = site.inputs, infer(call).output
    by_columns = call.inputs[1].stride[1] == 1
    if not is_contiguous(output) or not is_contiguous(call.inputs[0]) or not _describes_groups(call, output):
        return None

    def gradients(cotangent: fx.Node) -> Gradients:
        rows = cotangent if emit.value(cotangent).stride == output.stride else emit.copy(cotangent)
        first = second = None
        if site.wanted[1] and by_columns:
            second = emit.transpose(emit(call.op, emit.transpose(rows), source, ends))
        elif site.wanted[1]:
            second = emit(call.op, emit.transpose(source), rows, ends)
        if site.wanted[0]:
            first = emit(call.op, rows, emit.transpose(weights), ends)
        return [first, second, None]

    return _whole(site, gradients)


def _describes_groups(call: OpCall, output: TensorMetadata) -> bool:
    """Whether the product that reduces over each run of rows can be inferred for this dtype."""
    turned = output._replace(shape=output.shape[::-1], stride=output.stride[::-1])
    try:
        infer(OpCall(call.op, (turned, call.inputs[0], call.inputs[2])))
    except RuntimeError:
        return False
    return True
