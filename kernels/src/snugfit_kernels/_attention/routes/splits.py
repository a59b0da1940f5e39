"""Divides the keys among programs where there are too few queries to fill a card, as in decoding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.problem import AttentionProblem
from snugfit_kernels._attention.routes.tiles import MULTIPROCESSORS, padded_width
from snugfit_kernels._common.launcher import Launch, Launcher, kernel_in
from snugfit_kernels._common.sizes import Sizes, allocated_bytes

_MOST_QUERIES, _ENOUGH_PROGRAMS = 64, 2 * MULTIPROCESSORS
_SHORTEST = 1024  # keys, and a multiple of every tile's


@dataclass(frozen=True)
class Splits:
    """Each leaves its own result and statistics in float32, which a second kernel merges."""

    count: int
    keys: int
    """Of each but the last."""
    shape: Sizes
    """Of the partial results: splits, the batch from its slowest axis, queries and values."""
    merger: Launcher

    @classmethod
    def plan(
        cls, problem: AttentionProblem, axes: Sizes, strides: tuple[Sizes | None, ...]
    ) -> "Splits | None":
        """`strides` are those of the output and of the statistics."""
        batch, wanted = [problem.batch[axis] for axis in axes], _ENOUGH_PROGRAMS // math.prod(problem.batch)
        keys = -(-problem.key_length // (max(wanted, 1) * _SHORTEST)) * _SHORTEST
        if problem.query_length > _MOST_QUERIES or (count := -(-problem.key_length // keys)) < 3:
            return None
        rows, width = math.prod(batch) * problem.query_length, problem.value_size
        fixed = *strides, tuple(batch[1:]), problem.query_length, rows, count, width, padded_width(width)
        merger = Launcher(
            kernel_in("_attention.routes.triton_splits", "merge_kernel"), [Launch(rows, fixed, 4, 1)]
        )
        return cls(count, keys, (count, *batch, problem.query_length, width), merger)

    @property
    def strides(self) -> tuple[Sizes, Sizes]:
        """Of one split's results, and of its statistics."""
        steps = tuple(math.prod(self.shape[dim + 1 : -1]) for dim in range(1, len(self.shape) - 1))
        return (*(step * self.shape[-1] for step in steps), 1), (*steps, 1)

    @property
    def workspace_bytes(self) -> int:
        return sum(allocated_bytes(math.prod(each), torch.float32, "cuda") for each in self._shapes)

    @property
    def _shapes(self) -> list[Sizes]:
        return [self.shape, self.shape[:-1], self.shape[:-1]]

    def new_partials(self, query: Tensor) -> list[Tensor]:
        return [query.new_empty(each, dtype=torch.float32) for each in self._shapes]
