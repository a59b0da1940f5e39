"""The operator `snugfit::padded_linear`: a linear layer that pads the rows of its result to 16 bytes.

It is as fast on a padded source as on an aligned one.
"""

import math

import torch
from torch import Tensor

from snugfit_kernels._common.alignment import ALIGNED_ELEMENTS, aligned_parts
from snugfit_kernels._common.operator import define
from snugfit_kernels._linear.operator import checked_shape


def _new_result(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = checked_shape(source, weight, bias)
    padded = *shape[:-1], -(-shape[-1] // ALIGNED_ELEMENTS) * ALIGNED_ELEMENTS
    return source.new_empty_strided(shape, [math.prod(padded[dim + 1 :]) for dim in range(len(shape))])


def _run(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = _new_result(source, weight, bias)
    count, right = math.prod(source.shape[:-1]), weight.T
    left, out = source.reshape(count, source.shape[-1]), result.view(count, len(weight))
    for rows, columns, depth in aligned_parts(out, left, right):
        part, operands = out[rows, columns], (left[rows, depth], right[depth, columns])
        if depth.stop < len(right):
            part.addmm_(*operands)
        elif bias is None:
            torch.mm(*operands, out=part)
        else:
            torch.addmm(bias[columns], *operands, out=part)
    return result


define("padded_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _run, _new_result)
