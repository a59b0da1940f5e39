"""Attention's gradients for every problem: autograd's steps, one bounded block of scores at a time.

A block has all the keys of its queries, so it can do without what the forward saved. Where that is given it
is used, as the keys may then be only some of those that the softmax was taken over.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.blocks import Block, iterate_blocks, shrink_block, take
from snugfit_kernels._attention.problem import Arguments, AttentionProblem, Matrices, Wanted
from snugfit_kernels._attention.routes.blockwise import mask_scores
from snugfit_kernels._common.operator import shaped
from snugfit_kernels._common.sizes import SCALAR_BYTES, Sizes, allocated_bytes, wide_dtype


@dataclass(frozen=True)
class BlockwiseGradient:
    problem: AttentionProblem
    wanted: Wanted
    block: Sizes
    workspace_bytes: int

    @classmethod
    def plan(
        cls, problem: AttentionProblem, wanted: Wanted, device_type: str, limit_bytes: int
    ) -> "BlockwiseGradient":
        dtype = wide_dtype(problem.score_dtype)

        def cost(block: Sizes) -> int:
            counts = [*map(math.prod, _buffer_shapes(problem, wanted, block)), 2]
            return sum(allocated_bytes(count, dtype, device_type) for count in counts)

        block = shrink_block((*problem.batch, problem.query_length), cost, limit_bytes)
        return cls(
            problem, wanted, block, cost(block) + SCALAR_BYTES + _sum_bytes(problem, block, device_type)
        )

    def run(self, gradient: Tensor, given: Arguments, saved: list[Tensor], outputs: Sequence[Tensor]) -> None:
        problem, wanted = self.problem, self.wanted
        gradient = problem.extras[0].view(gradient)
        statistics = [layout.view(each) for layout, each in zip(problem.extras[1:], saved, strict=False)]
        query, key, value, biases, keep, fill, scale = problem.seen(given)
        outputs = [each.view(output) for each, output in zip(_outputs(problem, wanted), outputs, strict=True)]
        # Every step writes into these, so that no operator allocates behind the plan's back.
        dtype = wide_dtype(problem.score_dtype)
        buffers = [
            query.new_empty(math.prod(s), dtype=dtype) for s in _buffer_shapes(problem, wanted, self.block)
        ]
        filler, zero = query.new_zeros(2, dtype=dtype)
        filler.fill_(fill)

        sizes: Sizes = ()
        for block, is_first, is_last in self._blocks():
            if sizes != (now := _sizes(block, (*problem.batch, problem.query_length))):
                sizes, shapes = now, _buffer_shapes(problem, wanted, now)
                q, k, v, g, slopes, weights, offsets, *totals = map(shaped, buffers, shapes)
            torch.matmul(q.copy_(take(query, block)), k.copy_(take(key, block[:-1])).mT, out=slopes)
            mask_scores(problem, slopes.mul_(scale), block, biases, keep, filler, weights)
            if saved:
                highest, log_total = (take(each, block) for each in statistics[1:])
                torch.sub(slopes, highest, out=weights).exp_().div_(offsets.copy_(log_total).exp2_())
            else:
                torch.softmax(slopes, -1, out=weights)
            torch.matmul(g.copy_(take(gradient, block)), v.copy_(take(value, block[:-1])).mT, out=slopes)
            slopes.mul_(weights)
            if not saved:
                torch.sum(slopes, -1, keepdim=True, out=offsets)
            elif wanted is Wanted.QUERY:
                products = totals[0].copy_(take(statistics[0], block)).mul_(g)
                torch.sum(products, -1, keepdim=True, out=offsets)
            else:
                offsets.copy_(take(statistics[0], block))
            slopes.addcmul_(weights, offsets, value=-1)
            if keep is not None:
                torch.where(take(keep, block), slopes, zero, out=slopes)

            results = totals
            if wanted is Wanted.QUERY:
                results = [torch.matmul(slopes, k, out=q).mul_(scale), offsets]
            elif wanted is Wanted.KEY_AND_VALUE:
                _add_product(totals[0], slopes.mT, q.mul_(scale), is_first)
                _add_product(totals[1], weights.mT, g, is_first)
            else:
                _add_sum(totals[0], slopes, weights, is_first)
            for output, total in zip(outputs, results, strict=True) if is_last else ():
                take(output, block[:-1] if wanted is Wanted.KEY_AND_VALUE else block).copy_(total)

    def _blocks(self) -> Iterator[tuple[Block, bool, bool]]:
        """Blocks that add into the same part of the outputs come together. Says which begin and end a run."""
        extent = (*self.problem.batch, self.problem.query_length)
        if self.wanted < Wanted.QUERY:
            own = [axis for axis, size in enumerate(self.problem.extras[-1].sizes[:-1]) if size > 1]
        else:
            own = list(range(len(extent) - (self.wanted is Wanted.KEY_AND_VALUE)))
        summed = [axis for axis in range(len(extent)) if axis not in own]
        run = math.prod(-(-extent[axis] // self.block[axis]) for axis in summed)
        for at, block in zip(itertools.cycle(range(run)), iterate_blocks(extent, self.block, own + summed)):
            yield block, at == 0, at == run - 1


def _sizes(block: Block, extent: Sizes) -> Sizes:
    return tuple([min(part.stop, size) - part.start for part, size in zip(block, extent, strict=True)])


def _outputs(problem: AttentionProblem, wanted: Wanted) -> tuple[Matrices, ...]:
    return problem.extras[-1 if wanted < Wanted.QUERY else -2 :]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3), beta=0 if is_first else 1)


def _add_sum(total: Tensor, slopes: Tensor, spare: Tensor, is_first: bool) -> None:
    if axes := [axis for axis, size in enumerate(slopes.shape) if size != total.shape[axis]]:
        slopes = torch.sum(slopes, axes, keepdim=True, out=shaped(spare.view(-1), total.shape))
    (total.copy_ if is_first else total.add_)(slopes)


def _sum_bytes(problem: AttentionProblem, block: Sizes, device_type: str) -> int:
    """A sum that threads share stages their parts: one number each on the CPU, and far more on CUDA."""
    if device_type == "cpu":
        return 8 * torch.get_num_threads()
    return allocated_bytes(
        math.prod(block) * problem.key_length, wide_dtype(problem.score_dtype), device_type
    )


def _buffer_shapes(problem: AttentionProblem, wanted: Wanted, block: Sizes) -> list[Sizes]:
    """Query, key, value, gradient, slopes, weights and offsets of one block, then the terms of its sums."""
    keys, scores = (*block[:-1], problem.key_length), (*block, problem.key_length)
    key, value = (*keys, problem.head_size), (*keys, problem.value_size)
    query, gradient = (*block, problem.head_size), (*block, problem.value_size)
    shapes = [query, key, value, gradient, scores, scores, (*block, 1)]
    if wanted < Wanted.QUERY:
        return [*shapes, tuple(map(min, problem.extras[-1].sizes, scores))]
    return [*shapes, key, value] if wanted is Wanted.KEY_AND_VALUE else [*shapes, gradient]
