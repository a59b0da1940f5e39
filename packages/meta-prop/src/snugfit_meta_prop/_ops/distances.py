"""Pairwise distances."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from snugfit.internal.layouts import HALF
from snugfit.internal.operators import Emit
from snugfit.plugin import Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._derivatives.spellings import summed_to
from snugfit_meta_prop._ops.products import is_plain_product
from snugfit_meta_prop._tables.axes import again, batch_labels, labelled, rule
from snugfit_meta_prop._tables.costs import FLOPS, TEMPORARIES, Outputs, perhaps
from snugfit_meta_prop._tables.derivatives import Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


@rule("cdist.default")
def _cdist_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    left, right = call.inputs
    # By default more than 25 rows go through a matrix product, which rounds differently: pieces must agree.
    mode = call["compute_mode"] or (1 if max(output.shape[-2:]) > 25 else 2)

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, compute_mode=mode)

    inputs = [
        [*batch_labels(left.ndim - 2), "rows", "inner"],
        [*batch_labels(right.ndim - 2), "columns", "inner"],
    ]
    return labelled(call, inputs, [*batch_labels(output.ndim - 2), "rows", "columns"], output, apply)


@entry(FLOPS, "_cdist_forward")
def _distances_flops(call: OpCall, output: TensorMetadata) -> int:
    return 3 * output.numel * call.inputs[0].shape[-1]


@entry(TEMPORARIES, "_cdist_forward")
def _distances_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    batch = math.prod(outputs[0].shape[:-2])
    return perhaps(batch * math.prod(tensor.shape[-2:]) * tensor.dtype.itemsize for tensor in call.inputs)


@entry(TEMPORARIES, "_euclidean_dist")
def _distances_by_product_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Each side is squared, scaled, and joined with two more columns."""
    padded = [(t.numel + 4 * math.prod(t.shape[:-1])) * t.dtype.itemsize for t in call.inputs]
    # Half precision is squared and summed in float32, and oneDNN packs the product's operands.
    half = [4 * max(padded), torch.get_num_threads() << 20] * (outputs[0].dtype in HALF)
    return [*padded, *perhaps([max(padded), *half])]


@derivative("cdist.default")
def _distances_derivative(site: Site) -> Linearised | None:
    """Only the Euclidean distances that torch finds by a matrix product."""
    emit, call = site.emit, site.call
    mode = call["compute_mode"] or (1 if max(each.shape[-2] for each in call.inputs) > 25 else 2)
    if not is_plain_product(site, call.inputs) or call["p"] != 2 or mode != 1:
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
