"""The operator `snugfit::padded_linear`: a linear layer with a gap of a few elements after each result row.

cuBLAS's fast kernels for half precision need each row to start on 16 bytes. With 50,257 logits a row, an H200
takes six times as long without them.
"""

import math

import torch
from torch import Tensor

from snugfit_kernels._common.operator import define
from snugfit_kernels._common.sizes import ALIGNED_ELEMENTS
from snugfit_kernels._linear.operator import checked_shape


def _new_result(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = checked_shape(source, weight, bias)
    padded = *shape[:-1], -(-shape[-1] // ALIGNED_ELEMENTS) * ALIGNED_ELEMENTS
    return source.new_empty_strided(shape, [math.prod(padded[dim + 1 :]) for dim in range(len(shape))])


def _run(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = _new_result(source, weight, bias)
    rows = math.prod(source.shape[:-1])
    left, out = source.reshape(rows, source.shape[-1]), result.view(rows, len(weight))
    if bias is None:
        torch.mm(left, weight.T, out=out)
    else:
        torch.addmm(bias, left, weight.T, out=out)
    return result


define("padded_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _run, _new_result)
