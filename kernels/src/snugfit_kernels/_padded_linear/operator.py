"""The operator `snugfit::padded_linear`: a linear layer that pads the rows of its result to 16 bytes.

It is as fast on a padded source as on an aligned one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from snugfit_kernels._common.alignment import ALIGNED_ELEMENTS, aligned_parts
from snugfit_kernels._common.operator import define
from snugfit_kernels._common.sizes import HALF_DTYPES
from snugfit_kernels._gradients.add_product import cublas_widens, widening_workspace
from snugfit_kernels._linear.operator import checked_shape

if TYPE_CHECKING:
    from snugfit.plugin import TensorMetadata


def _new_result(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = checked_shape(source, weight, bias)
    padded = *shape[:-1], -(-shape[-1] // ALIGNED_ELEMENTS) * ALIGNED_ELEMENTS
    return source.new_empty_strided(shape, [math.prod(padded[dim + 1 :]) for dim in range(len(shape))])


def _run(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = _new_result(source, weight, bias)
    count, right = math.prod(source.shape[:-1]), weight.T
    left, out = source.reshape(count, source.shape[-1]), result.view(count, len(weight))
    parts = aligned_parts(out, left, right)
    if source.dtype in HALF_DTYPES and parts[-1][2].start:
        # Added to the rounded product of the others, the last few columns would be lost in every row alike.
        total = out.new_zeros(out.shape, dtype=torch.float32)
        torch.ops.snugfit.add_product_.default(total, left, right)
        out.copy_(total if bias is None else total.add_(bias.float()))
        return result
    for rows, columns in (each[:2] for each in parts if not each[2].start):
        if bias is None:
            torch.mm(left[rows], right[:, columns], out=out[rows, columns])
        else:
            torch.addmm(bias[columns], left[rows], right[:, columns], out=out[rows, columns])
    return result


def padded_linear_workspace(source: TensorMetadata, result: TensorMetadata) -> list[int]:
    """Beyond what a linear layer takes."""
    gaps = (step - source.shape[-1] for step in source.stride[:-1])
    if source.dtype not in HALF_DTYPES or not any(0 < each < ALIGNED_ELEMENTS for each in gaps):
        return []
    where, depth, columns = source.device.type, source.shape[-1], result.shape[-1]
    left = math.prod(source.shape[:-1]), depth
    widening = 0 if cublas_widens(source.dtype, where) else widening_workspace(left, (depth, columns), where)
    return [4 * result.numel, 4 * columns, widening]


define("padded_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _run, _new_result)
