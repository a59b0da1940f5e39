"""The strides that torch's element-wise kernels give their result.

The meta device differs on dimensions of length 1. Those decide whether a later convolution or norm takes the
tensor for channels-last, and so what it copies.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from snugfit._graph.layouts import channels_last_strides
from snugfit._operators.values import (
    OpCall,
    TensorMetadata,
    dense_strides,
    has_strides,
    is_contiguous,
    is_dense,
)

# These make a tensor of a Python number, which then counts as an operand of another shape.
_WRAPS_NUMBERS = {"add", "sub", "rsub", "mul", "div", "where", "eq", "ne", "lt", "le", "gt", "ge"}
_NOT_ITERATED = {"clone", "masked_fill"}


@cache
def is_iterated(op: Any) -> bool:
    plain = not op._schema.is_mutable and len(op._schema.returns) == 1
    return plain and torch.Tag.pointwise in op.tags and op.overloadpacket.__name__ not in _NOT_ITERATED


def elementwise_strides(call: OpCall, shape: tuple[int, ...]) -> tuple[int, ...]:
    operands = call.inputs
    numbers = call.op.overloadpacket.__name__ in _WRAPS_NUMBERS and len(operands) < len(call.args)
    if not numbers and all(each.shape == shape for each in operands):
        if all(map(is_contiguous, operands)):
            return dense_strides(shape)
        if len(shape) == 4 and all(has_strides(each, channels_last_strides(shape)) for each in operands):
            return channels_last_strides(shape)
        if is_dense(operands[0]) and all(each.stride == operands[0].stride for each in operands):
            return operands[0].stride
    return dense_strides(shape, _order([_broadcast_strides(each, shape) for each in operands], shape)[::-1])


def _broadcast_strides(tensor: TensorMetadata, shape: Sequence[int]) -> list[int]:
    missing = len(shape) - tensor.ndim
    own = zip(tensor.shape, tensor.stride, shape[missing:], strict=True)
    return [0] * missing + [step if size == full else 0 for size, step, full in own]


def _order(strides: Sequence[Sequence[int]], shape: Sequence[int]) -> list[int]:
    """Innermost first. The first operand with an opinion on a pair of dimensions decides it."""

    def compare(a: int, b: int) -> int:
        for steps in strides:
            if steps[a] and steps[b]:
                if steps[a] != steps[b]:
                    return steps[a] - steps[b]
                if shape[a] > shape[b]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for before in reversed(range(moving)):
            verdict = compare(order[before], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[before], order[moving], moving = order[moving], order[before], before
    return order
