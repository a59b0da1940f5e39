"""Spells a two-operand einsum out as views and one matrix product.

einsum copies its operands into the layout that the product needs, out of sight. Spelled out, a copy of an
operand that does not change can leave the loop, and attention written with einsum is found like any other.
"""

import math
from collections.abc import Hashable

import torch
from torch import fx

from snugfit.internal.operators import einsum_labels, instances
from snugfit.plugin import Match, Op, Rewrite

aten = torch.ops.aten


def _lower(edit: Match) -> fx.Node | None:
    call = edit.facts.nodes[edit.node].call
    assert call is not None
    if len(call.inputs) != 2 or call.inputs[0].dtype != call.inputs[1].dtype:
        return None
    if not (call.inputs[0].dtype.is_floating_point or call.inputs[0].dtype.is_complex):
        return None  # einsum needs no product for an inner size of 1, and CUDA has none for integers.
    (left, right), result = einsum_labels(call["equation"], [tensor.ndim for tensor in call.inputs])
    sizes = dict(zip(left, call.inputs[0].shape, strict=True))
    for label, size in zip(right, call.inputs[1].shape, strict=True):
        if sizes.setdefault(label, size) != size:
            return None
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label in right and label not in result]
    if not inner or len(left) != len(batch + rows + inner) or len(right) != len(batch + inner + columns):
        return None
    if len(set(left)) != len(left) or len(set(right)) != len(right):
        return None

    def as_matrices(operand: fx.Node, labels: list[Hashable], *groups: list[Hashable]) -> fx.Node:
        ordered = edit.permute(
            operand, [labels.index(label) for group in (batch, *groups) for label in group]
        )
        merged = [math.prod(sizes[label] for label in group) for group in groups]
        return edit.reshape(ordered, [*(sizes[label] for label in batch), *merged])

    first, second = instances(edit.node.args, fx.Node)
    product = edit(
        aten.matmul.default, as_matrices(first, left, rows, inner), as_matrices(second, right, inner, columns)
    )
    order = batch + rows + columns
    unmerged = edit.reshape(product, [sizes[label] for label in order])
    return edit.permute(unmerged, [order.index(label) for label in result])


EINSUM = Rewrite(Op([aten.einsum.default]), _lower)
