"""The CPU route: sdpa's flash kernel, fed in blocks wherever an operand or the result needs a copy."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._blocks import Block, count_in_block, iterate_blocks, shrink_block, take
from ._problem import HALF_DTYPES, Operand, Problem, Sizes, round_fill
from ._torch_private import cpu_flash, cpu_flash_workspace

# The kernel can only add a mask. Adding a fill equals writing it where the sum rounds to the fill itself:
# below these, for scores of up to 1e22 in size.
_SWALLOWING_FILL = {torch.float32: -1e30, torch.float64: -1e39}
_SCALAR_BYTES = 16  # the few 0-dimensional tensors that wrap Python numbers


@dataclass(frozen=True)
class CpuFlashRoute:
    problem: Problem
    block: Sizes | None  # None: one call, whose result is the output
    workspace_bytes: int

    @staticmethod
    def supports(problem: Problem, fill: float) -> bool:
        wide = _wide_dtype(problem)
        return (
            problem.head_size == problem.value_size
            and torch.promote_types(problem.score_dtype, wide) == wide
            and (problem.keep is None or fill <= _SWALLOWING_FILL[wide])
            # float16's minimum swallows a score only when the sum is rounded to float16.
            and not (problem.biases and problem.score_dtype == torch.float16)
        )

    @classmethod
    def plan(cls, problem: Problem, limit_bytes: int, threads: int) -> "CpuFlashRoute":
        def kernel_bytes(block: Sizes) -> int:
            return cpu_flash_workspace(block, problem.key_length, problem.head_size, problem.dtype, threads)

        def block_bytes(block: Sizes) -> int:
            result_bytes = math.prod(block) * problem.value_size * problem.dtype.itemsize
            return _staged_bytes(problem, block) + result_bytes

        whole = (1,) * (len(problem.batch) - 2) + (*problem.batch[-2:], problem.query_length)
        if _result_is_output(problem) and (staged := _staged_bytes(problem, whole)) <= limit_bytes:
            return cls(problem, None, staged + kernel_bytes(whole))
        block = shrink_block(whole, block_bytes, limit_bytes)
        return cls(problem, block, block_bytes(block) + kernel_bytes(block))

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        biases: list[Tensor],
        keep: Tensor | None,
        fill: float,
        scale: float,
    ) -> Tensor:
        problem = self.problem
        query, key, value = problem.query.view(query), problem.key.view(key), problem.value.view(value)
        biases = [operand.view(bias) for operand, bias in zip(problem.biases, biases, strict=True)]
        keep = None if keep is None or problem.keep is None else problem.keep.view(keep)
        fill = round_fill(fill, problem.score_dtype)
        if self.block is None:
            mask = _build_mask(problem, biases, keep, fill)
            result = self._attend(query, key, value, mask, problem.batch, scale)
            return result.as_strided(problem.output_shape, problem.output_strides)

        result = problem.new_output(query)
        output, extent = problem.output.view(result), (*problem.batch, problem.query_length)
        # With the mask's own axes slowest, each part of it is built once.
        varies = [size > 1 for size in _mask_sizes(problem)[:-1]]
        order = sorted(range(len(extent)), key=lambda axis: not varies[axis])
        mask = None
        built: Block | None = None
        for block in iterate_blocks(extent, self.block, order):
            if (part := tuple(s for s, own in zip(block, varies, strict=True) if own)) != built:
                mask, built = None, part  # frees the last part first
                kept = None if keep is None else take(keep, block)
                mask = _build_mask(problem, [take(bias, block) for bias in biases], kept, fill)
            target = take(output, block)
            q, k, v = take(query, block), take(key, block[:-1]), take(value, block[:-1])
            target.copy_(self._attend(q, k, v, mask, target.shape[-4:-2], scale))
        return result

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, batch: Sizes, scale: float
    ) -> Tensor:
        leading = (0,) * (len(self.problem.batch) - 2)
        operands = self.problem.query, self.problem.key, self.problem.value
        query, key, value = (
            (tensor if _is_row_major(operand) else _dense_copy(tensor))[leading].expand(*batch, -1, -1)
            for tensor, operand in zip((query, key, value), operands, strict=True)
        )
        if mask is None:
            return cpu_flash(query, key, value, None, scale)
        result = cpu_flash(query, key, value, mask[leading], scale)
        # The kernel gives 0 for a row of -inf, where softmax gives NaN.
        blank = mask[leading].amax(-1, keepdim=True).isneginf()
        return result.masked_fill_(blank, torch.nan) if blank.any() else result


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _wide_dtype(problem: Problem) -> torch.dtype:
    """The dtype that the kernel accumulates in."""
    return torch.float32 if problem.dtype in HALF_DTYPES else problem.dtype


def _is_row_major(operand: Operand) -> bool:
    """Whether BLAS can read the operand's matrices as they lie."""
    *outer, row, column = operand.strides
    width = operand.sizes[-1]
    return column == 1 and row >= width and all(stride == 0 or stride >= width for stride in outer)


def _result_is_output(problem: Problem) -> bool:
    """The kernel orders its result's axes in memory as the query's: is that the output's order?"""
    if len(problem.batch) > 2 or not _is_row_major(problem.query):
        return False
    pairs = zip(problem.output.sizes, problem.output.strides, problem.query.strides, strict=True)
    strides = [0] + [query for _, query in sorted((out, query) for size, out, query in pairs if size > 1)]
    return strides == sorted(set(strides))


def _mask_sizes(problem: Problem) -> Sizes:
    """The joint broadcast shape of the biases and keep."""
    sizes = [operand.sizes for operand in (*problem.biases, problem.keep) if operand is not None]
    return tuple(map(max, zip((1,) * (len(problem.batch) + 2), *sizes, strict=True)))


def _needs_building(problem: Problem) -> bool:
    if problem.keep is not None or len(problem.biases) > 1:
        return True
    readable = problem.dtype, _wide_dtype(problem)
    return any(bias.strides[-1] > 1 or bias.dtype not in readable for bias in problem.biases)


def _build_mask(problem: Problem, biases: list[Tensor], keep: Tensor | None, fill: float) -> Tensor | None:
    """One additive mask for the biases and keep, no larger than their joint broadcast shape."""
    if not _needs_building(problem):
        return biases[0] if biases else None
    parts = biases if keep is None else [*biases, keep]
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    mask = parts[0].new_empty(shape, dtype=_wide_dtype(problem))
    if biases:
        mask.copy_(biases[0])
    else:
        mask.zero_()
    for bias in biases[1:]:
        mask.add_(bias.to(mask.dtype))
    return mask if keep is None else torch.where(keep, mask, mask.new_full((), fill), out=mask)


def _staged_bytes(problem: Problem, block: Sizes) -> int:
    """The copies and masks that `_build_mask` and `_attend` make for one block."""
    total = 0
    for operand, axes in ((problem.query, block), (problem.key, block[:-1]), (problem.value, block[:-1])):
        if not _is_row_major(operand):
            total += count_in_block(operand, axes) * operand.dtype.itemsize
    if not problem.biases and problem.keep is None:
        return total
    sizes, wide = _mask_sizes(problem), _wide_dtype(problem)
    rows = math.prod(map(min, sizes, block))
    total += rows * (wide.itemsize + 1) + _SCALAR_BYTES  # each row's maximum, and whether it is -inf
    if _needs_building(problem):
        casts = sum(count_in_block(bias, block) for bias in problem.biases[1:] if bias.dtype != wide)
        total += (rows * sizes[-1] + casts) * wide.itemsize
    return total
