"""The route that serves every problem: the twin's steps, one bounded block of scores at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.blocks import Block, iterate_blocks, shrink_block, take
from snugfit_kernels._attention.problem import Arguments, AttentionProblem
from snugfit_kernels._common.sizes import SCALAR_BYTES, Sizes, allocated_bytes


@dataclass(frozen=True)
class BlockwiseRoute:
    problem: AttentionProblem
    block: Sizes
    dtype: torch.dtype  # to compute in
    workspace_bytes: int

    @classmethod
    def plan(cls, problem: AttentionProblem, device_type: str, limit_bytes: int) -> "BlockwiseRoute":
        dtype = problem.score_dtype
        if device_type == "cpu":  # half-precision matmul allocates scratch of a size that oneDNN chooses
            dtype = torch.promote_types(dtype, torch.float32)

        def cost(block: Sizes) -> int:
            return sum(allocated_bytes(count, dtype, device_type) for count in _buffer_counts(problem, block))

        block = shrink_block((*problem.batch, problem.query_length), cost, limit_bytes)
        return cls(problem, block, dtype, cost(block) + SCALAR_BYTES)

    def run(self, given: Arguments, statistics: Sequence[Tensor] = ()) -> Tensor:
        problem = self.problem
        result = problem.new_output(given.query)
        output = problem.output.view(result)
        query, key, value, biases, keep, fill, scale = problem.seen(given)
        # Every step writes into these, so that no operator allocates behind the plan's back.
        buffers = [query.new_empty(count, dtype=self.dtype) for count in _buffer_counts(problem, self.block)]
        filler = buffers.pop().fill_(fill)

        extent = (*problem.batch, problem.query_length)
        for block in iterate_blocks(extent, self.block, range(len(extent))):
            target = take(output, block)
            shapes = _buffer_shapes(problem, target.shape[:-1])
            q, k, v, scores, spare, mixed = (
                buffer[: math.prod(shape)].view(shape) for buffer, shape in zip(buffers, shapes, strict=True)
            )
            torch.matmul(q.copy_(take(query, block)), k.copy_(take(key, block[:-1])).mT, out=scores)
            mask_scores(problem, scores.mul_(scale), block, biases, keep, filler, spare)
            torch.softmax(scores, -1, out=spare)
            if statistics:
                highest, log_total = (take(problem.extras[0].view(each), block) for each in statistics)
                column = mixed.view(-1)[: highest.numel()].view(highest.shape)
                highest.copy_(torch.amax(scores, -1, keepdim=True, out=column))
                log_total.copy_(torch.amax(spare, -1, keepdim=True, out=column)).log2_().neg_()
            target.copy_(torch.matmul(spare, v.copy_(take(value, block[:-1])), out=mixed))
        return result


def mask_scores(
    problem: AttentionProblem,
    scores: Tensor,
    block: Block,
    biases: list[Tensor],
    keep: Tensor | None,
    filler: Tensor,
    spare: Tensor,
) -> None:
    """Applies the biases and keep to one block of scores, in place."""
    for whole in biases:
        bias = take(whole, block)
        scores.add_(bias if bias.dtype == scores.dtype else spare.copy_(bias))
        if problem.score_dtype == torch.float16 != scores.dtype:
            # float16's minimum swallows a score only when the sum is rounded to float16.
            rounded = spare.view(-1).view(torch.float16)[: scores.numel()].view(scores.shape)
            scores.copy_(rounded.copy_(scores))
    if keep is not None:
        torch.where(take(keep, block), scores, filler, out=scores)


def _buffer_shapes(problem: AttentionProblem, block: Sizes) -> list[Sizes]:
    """Query, key, value, scores, weights and output of one block."""
    keys, scores = (*block[:-1], problem.key_length), (*block, problem.key_length)
    head, value = problem.head_size, problem.value_size
    return [(*block, head), (*keys, head), (*keys, value), scores, scores, (*block, value)]


def _buffer_counts(problem: AttentionProblem, block: Sizes) -> list[int]:
    """The elements of those buffers, and one for the fill."""
    return [*map(math.prod, _buffer_shapes(problem, block)), 1]
