"""Finds how far each query, or each key, reaches under a mask, so that the kernels can skip the other tiles.

The mask's values are read, so a causal mask, a window and packed documents all gain. A skipped score is below
-60,000, and so weighs nothing beside one above -10,000. A row with no such score is not skipped in.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit_kernels._attention.problem import AttentionProblem, Matrices
from snugfit_kernels._common.launcher import Launch, Launcher, kernel_in
from snugfit_kernels._common.sizes import allocated_bytes

# A mask is the same for all heads, where a learned bias is not. With fewer, one more read does not pay.
_LEAST_HEADS, _LEAST_QUERIES, _LEAST_KEYS, _TILE = 4, 64, 256, 64


@dataclass(frozen=True)
class MaskReach:
    slot: int  # among the two biases and keep
    length: int
    launcher: Launcher

    @classmethod
    def plan(
        cls, problem: AttentionProblem, masks: list[Matrices | None], of_keys: bool
    ) -> "MaskReach | None":
        lengths = problem.query_length, problem.key_length
        if problem.batch[-1] < _LEAST_HEADS or lengths[0] < _LEAST_QUERIES or lengths[1] < _LEAST_KEYS:
            return None
        found = [(at, x) for at, x in enumerate(masks) if x and x.sizes[-3:] == (1, *lengths)]
        if not found:
            return None
        (slot, mask), order = found[-1], -1 if of_keys else 1
        programs = math.prod(mask.sizes[:-2]) * math.prod(-(-each // _TILE) for each in lengths)
        strides = *mask.strides[:-2], *mask.strides[-2:][::order]
        launch = Launch(programs, (strides, mask.sizes[1:-2], *lengths[::order], slot == 2, _TILE), 4, 1)
        kernel = kernel_in("_attention.routes.triton_reach", "reach_kernel")
        return cls(slot, lengths[of_keys], Launcher(kernel, [launch]))

    @property
    def workspace_bytes(self) -> int:
        return allocated_bytes(2 * self.length, torch.int32, "cuda")

    def run(self, masks: list[Tensor | None], fill: float) -> Tensor:
        mask = masks[self.slot]
        assert mask is not None
        bounds = mask.new_zeros(2 * self.length, dtype=torch.int32)
        self.launcher((mask, bounds), fill)
        return bounds
