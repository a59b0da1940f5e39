"""The CPU route: sdpa's flash kernel, fed in blocks wherever an operand or the result needs a copy."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.blocks import Block, count_in_block, iterate_blocks, shrink_block, take
from snugfit_kernels._attention.problem import Arguments, AttentionProblem
from snugfit_kernels._common.sizes import SCALAR_BYTES, Sizes, wide_dtype
from snugfit_kernels._torch_private import cpu_flash, cpu_flash_workspace

# The kernel can only add a mask. Adding a fill equals writing it where the sum rounds to the fill itself:
# below these, for scores of up to 1e22 in size.
_SWALLOWING_FILL = {torch.float32: -1e30, torch.float64: -1e39}


@dataclass(frozen=True)
class CpuFlashRoute:
    problem: AttentionProblem
    block: Sizes | None  # None: one call, whose result is the output
    workspace_bytes: int

    @staticmethod
    def supports(problem: AttentionProblem, fill: float) -> bool:
        wide = wide_dtype(problem.dtype)
        return (
            problem.head_size == problem.value_size
            and torch.promote_types(problem.score_dtype, wide) == wide
            and (problem.keep is None or fill <= _SWALLOWING_FILL[wide])
            # float16's minimum swallows a score only when the sum is rounded to float16.
            and not (problem.biases and problem.score_dtype == torch.float16)
        )

    @classmethod
    def plan(cls, problem: AttentionProblem, limit_bytes: int, threads: int) -> "CpuFlashRoute":
        whole = (1,) * (len(problem.batch) - 2) + (*problem.batch[-2:], problem.query_length)
        # The kernel lays its result out as the query.
        direct = problem.query_is_ordered_as_output() and _staged_bytes(problem, whole) <= limit_bytes

        def held_bytes(block: Sizes) -> int:
            result_bytes = 0 if direct else math.prod(block) * problem.value_size * problem.dtype.itemsize
            return _staged_bytes(problem, block) + result_bytes

        block = shrink_block(whole, held_bytes, limit_bytes)
        kernel_bytes = cpu_flash_workspace(
            block, problem.key_length, problem.head_size, problem.dtype, threads
        )
        passing_bytes = max(kernel_bytes, _mask_scratch_bytes(problem, block))
        return cls(problem, None if direct else block, held_bytes(block) + passing_bytes + SCALAR_BYTES)

    def run(self, given: Arguments) -> Tensor:
        problem = self.problem
        query, key, value, biases, keep, fill, scale = problem.seen(given)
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
            (tensor if operand.is_row_major() else _dense_copy(tensor))[leading].expand(*batch, -1, -1)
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


def _mask_sizes(problem: AttentionProblem) -> Sizes:
    """The joint broadcast shape of the biases and keep."""
    sizes = [operand.sizes for operand in (*problem.biases, problem.keep) if operand is not None]
    return tuple(map(max, zip((1,) * (len(problem.batch) + 2), *sizes, strict=True)))


def _needs_building(problem: AttentionProblem) -> bool:
    if problem.keep is not None or len(problem.biases) > 1:
        return True
    readable = problem.dtype, wide_dtype(problem.dtype)
    return any(bias.strides[-1] > 1 or bias.dtype not in readable for bias in problem.biases)


def _build_mask(
    problem: AttentionProblem, biases: list[Tensor], keep: Tensor | None, fill: float
) -> Tensor | None:
    """One additive mask for the biases and keep, no larger than their joint broadcast shape."""
    if not _needs_building(problem):
        return biases[0] if biases else None
    parts = biases if keep is None else [*biases, keep]
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    mask = parts[0].new_empty(shape, dtype=wide_dtype(problem.dtype))
    mask = mask.copy_(biases[0]) if biases else mask.zero_()
    for bias in biases[1:]:
        mask.add_(bias.to(mask.dtype))
    return mask if keep is None else torch.where(keep, mask, mask.new_full((), fill), out=mask)


def _staged_bytes(problem: AttentionProblem, block: Sizes) -> int:
    """The copies and masks that `_build_mask` and `_attend` make for one block."""
    total = 0
    for operand, axes in ((problem.query, block), (problem.key, block[:-1]), (problem.value, block[:-1])):
        if not operand.is_row_major():
            total += count_in_block(operand, axes) * operand.dtype.itemsize
    if _needs_building(problem):
        total += _mask_rows(problem, block) * _mask_sizes(problem)[-1] * wide_dtype(problem.dtype).itemsize
    return total


def _mask_scratch_bytes(problem: AttentionProblem, block: Sizes) -> int:
    """What a block's mask needs before and after the kernel: a cast, then each row's maximum and a flag."""
    wide = wide_dtype(problem.dtype)
    cast = sum(count_in_block(bias, block) for bias in problem.biases[1:] if bias.dtype != wide)
    return max(cast * wide.itemsize, _mask_rows(problem, block) * (wide.itemsize + 1))


def _mask_rows(problem: AttentionProblem, block: Sizes) -> int:
    return math.prod(map(min, _mask_sizes(problem), block))
