"""The one decision, shared by a call and by its workspace estimate, of which route serves a problem."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit_kernels._attention.blocks import limit_bytes
from snugfit_kernels._attention.problem import (
    Arguments,
    AttentionProblem,
    Implementation,
    Layout,
    Signature,
    Wanted,
    check_operands,
    dense_layout,
    describe,
)
from snugfit_kernels._attention.routes.blockwise import BlockwiseRoute
from snugfit_kernels._attention.routes.blockwise_gradients import BlockwiseGradient
from snugfit_kernels._attention.routes.cpu_flash import CpuFlashRoute
from snugfit_kernels._attention.routes.cudnn import CudnnRoute
from snugfit_kernels._attention.routes.tiled import TritonRoute
from snugfit_kernels._attention.routes.tiled_gradients import TritonGradient
from snugfit_kernels._common.switch import uses_triton


class Target(NamedTuple):
    """All that a route depends on besides the problem. Every cache of routes has it in its key."""

    device_type: str
    threads: int
    has_triton: bool

    @classmethod
    def now(cls, device_type: str) -> "Target":
        return cls(device_type, torch.get_num_threads(), uses_triton(device_type))

    @property
    def limit_bytes(self) -> int:
        return limit_bytes(self.device_type, self.threads)


@dataclass(frozen=True)
class ZeroRoute:
    """An empty output, or a sum over no keys."""

    problem: AttentionProblem
    workspace_bytes: int = 0

    def run(self, given: Arguments, statistics: Sequence[Tensor] = ()) -> Tensor:
        return self.problem.new_output(given.query).zero_()


@functools.lru_cache(maxsize=4096)
def choose_route(signature: Signature, fill: float, target: Target) -> Implementation:
    problem = describe(signature)
    if _is_empty(problem):
        return ZeroRoute(problem)
    if target.device_type == "cpu":
        if CpuFlashRoute.supports(problem, fill):
            return CpuFlashRoute.plan(problem, target.limit_bytes, target.threads)
    elif _runs_in_triton(problem, target):
        route = TritonRoute.plan(problem)
        return CudnnRoute(problem, route) if CudnnRoute.wins(problem) else route
    return BlockwiseRoute.plan(problem, target.device_type, target.limit_bytes)


@functools.lru_cache(maxsize=4096)
def choose_statistics_route(signature: Signature, target: Target) -> ZeroRoute | TritonRoute | BlockwiseRoute:
    """A route that also writes each row's statistics."""
    problem = describe(signature, (dense_layout((*check_operands(signature)[:-1], 1), torch.float32),))
    if _is_empty(problem):
        return ZeroRoute(problem)
    if _runs_in_triton(problem, target):
        return TritonRoute.plan(problem)
    return BlockwiseRoute.plan(problem, target.device_type, target.limit_bytes)


def choose_gradient_route(
    signature: Signature, extras: tuple[Layout, ...], wanted: Wanted, has_statistics: bool, target: Target
) -> TritonGradient | BlockwiseGradient | None:
    """`extras` are the result's gradient, the saved tensors and the outputs. None where those are zeros."""
    problem = describe(signature, extras)
    if _is_empty(problem):
        return None
    if has_statistics and _runs_in_triton(problem, target):
        return TritonGradient.plan(problem, wanted)
    return BlockwiseGradient.plan(problem, wanted, target.device_type, target.limit_bytes)


def _runs_in_triton(problem: AttentionProblem, target: Target) -> bool:
    return target.has_triton and TritonRoute.supports(problem)


def _is_empty(problem: AttentionProblem) -> bool:
    return problem.key_length == 0 or math.prod(problem.output_shape) == 0
