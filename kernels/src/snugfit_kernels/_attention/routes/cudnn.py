"""The CUDA route through sdpa's cuDNN backend, for the calls on which it beats our kernel."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from snugfit_kernels._attention.problem import Arguments, AttentionProblem, Implementation
from snugfit_kernels._common.sizes import HALF_DTYPES
from snugfit_kernels._torch_private import CUDNN_WORKSPACE_BYTES, cudnn_attention

# On an H200 in bfloat16 with no mask, cuDNN took 0.122 ms to our 0.139 ms for heads of 64, 0.21 to 0.31 for
# 128, but 0.69 to 0.39 for 32. With a bias it was slower for every head size; sdpa's others lost too.
_HEAD_SIZES = range(64, 129, 8)
# The size of the smallest of those calls. cuDNN takes 55 ms (H100) to set up each new shape: too much below.
_MIN_FLOPS = 5e10
# By those times, it has made up for that after this much work. The first few shapes need not wait for it.
_PAYS_OFF_FLOPS, _FREE_SHAPES, _MOST_COUNTED = 1.6e14, 8, 256


class SetUps:
    """Where sizes change at each call, cuDNN would set up for longer than it runs."""

    def __init__(self) -> None:
        self._done: set[Hashable] = set()
        self._work = lru_cache(_MOST_COUNTED)(lambda shape: [0.0])

    def is_due(self, shape: Hashable, flops: float) -> bool:
        """Asked at each call."""
        (work := self._work(shape))[0] += flops
        if len(self._done) < _FREE_SHAPES or work[0] >= _PAYS_OFF_FLOPS:
            self._done.add(shape)
        return shape in self._done


_SET_UPS = SetUps()


@dataclass(frozen=True)
class CudnnRoute:
    problem: AttentionProblem
    fallback: Implementation  # whether cuDNN takes a call is known only on the card

    @property
    def workspace_bytes(self) -> int:
        return max(CUDNN_WORKSPACE_BYTES, self.fallback.workspace_bytes)

    @staticmethod
    def wins(problem: AttentionProblem) -> bool:
        return (
            problem.dtype in HALF_DTYPES
            and not problem.biases
            and problem.keep is None
            and problem.value_size == problem.head_size in _HEAD_SIZES
            and _flops(problem) >= _MIN_FLOPS
            and problem.query_is_ordered_as_output()  # cuDNN lays its result out as the query
            and all(
                operand.is_row_major()
                and operand.sizes[:-2] == problem.batch
                and all(stride % 8 == 0 for stride in operand.strides[:-1])  # 16 bytes
                for operand in (problem.query, problem.key, problem.value)
            )
        )

    def run(self, given: Arguments) -> Tensor:
        problem = self.problem
        # Flash kernels may take a row's maximum before they scale it, which is wrong for other scales.
        is_suited = given.scale > 0 and torch.cuda.get_device_capability(given.query.device) >= (9, 0)
        if is_suited and _SET_UPS.is_due(problem, _flops(problem)):
            result = cudnn_attention(*problem.seen(given)[:3], given.scale)
            if result is not None:
                return result.as_strided(problem.output_shape, problem.output_strides)
        return self.fallback.run(given)


def _flops(problem: AttentionProblem) -> int:
    return 4 * problem.score_count * problem.head_size
