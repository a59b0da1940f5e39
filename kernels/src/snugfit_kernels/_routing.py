"""The one decision, shared by a call and by its workspace estimate, of which route serves a problem."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._gradient_blockwise import BlockwiseGradient
from ._gradient_triton import TritonGradient
from ._operator import uses_triton
from ._problem import Layout, Problem, Route, Signature, Wanted, check_operands, dense_layout, describe
from ._route_blockwise import BlockwiseRoute
from ._route_cpu_flash import CpuFlashRoute
from ._route_cudnn import CudnnRoute
from ._route_triton import TritonRoute

# Temporaries of one block: about a core's L2 cache for each thread, and on a GPU enough to hide launches.
_CPU_BLOCK_BYTES_PER_THREAD = 2**20
_DEVICE_BLOCK_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ZeroRoute:
    """An empty output, or a sum over no keys."""

    problem: Problem
    workspace_bytes: int = 0

    def run(self, query: Tensor, *_: object, **__: object) -> Tensor:
        return self.problem.new_output(query).zero_()


@functools.lru_cache(maxsize=4096)
def choose_route(signature: Signature, device_type: str, fill: float, threads: int) -> Route:
    problem = describe(signature)
    if _is_empty(problem):
        return ZeroRoute(problem)
    if device_type == "cpu":
        limit_bytes = _limit_bytes(device_type, threads)
        if CpuFlashRoute.supports(problem, fill):
            return CpuFlashRoute.plan(problem, limit_bytes, threads)
        return BlockwiseRoute.plan(problem, device_type, limit_bytes)
    if _runs_in_triton(problem, device_type):
        route = TritonRoute.plan(problem)
        return CudnnRoute(problem, route) if CudnnRoute.wins(problem) else route
    return BlockwiseRoute.plan(problem, device_type, _DEVICE_BLOCK_BYTES)


@functools.lru_cache(maxsize=4096)
def choose_statistics_route(
    signature: Signature, device_type: str, threads: int
) -> ZeroRoute | TritonRoute | BlockwiseRoute:
    """A route that also writes each row's statistics."""
    problem = describe(signature, (dense_layout((*check_operands(signature)[:-1], 1), torch.float32),))
    if _is_empty(problem):
        return ZeroRoute(problem)
    if _runs_in_triton(problem, device_type):
        return TritonRoute.plan(problem)
    return BlockwiseRoute.plan(problem, device_type, _limit_bytes(device_type, threads))


def choose_gradient_route(
    signature: Signature,
    extras: tuple[Layout, ...],
    wanted: Wanted,
    has_statistics: bool,
    device_type: str,
    threads: int,
) -> TritonGradient | BlockwiseGradient | None:
    """`extras` are the result's gradient, the saved tensors and the outputs. None where those are zeros."""
    problem = describe(signature, extras)
    if _is_empty(problem):
        return None
    if has_statistics and _runs_in_triton(problem, device_type):
        return TritonGradient.plan(problem, wanted)
    return BlockwiseGradient.plan(problem, wanted, device_type, _limit_bytes(device_type, threads))


def _runs_in_triton(problem: Problem, device_type: str) -> bool:
    return uses_triton(device_type) and TritonRoute.supports(problem)


def _is_empty(problem: Problem) -> bool:
    return problem.key_length == 0 or math.prod(problem.output_shape) == 0


def _limit_bytes(device_type: str, threads: int) -> int:
    return threads * _CPU_BLOCK_BYTES_PER_THREAD if device_type == "cpu" else _DEVICE_BLOCK_BYTES
