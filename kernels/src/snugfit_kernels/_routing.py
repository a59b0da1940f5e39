"""The one decision, shared by a call and by its workspace estimate, of which route serves a problem."""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from ._problem import Problem, Route, Signature, describe
from ._route_blockwise import BlockwiseRoute
from ._route_cpu_flash import CpuFlashRoute
from ._route_cudnn import CudnnRoute
from ._route_triton import TritonRoute, triton_is_usable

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
    if problem.key_length == 0 or math.prod(problem.output_shape) == 0:
        return ZeroRoute(problem)
    if device_type == "cpu":
        limit_bytes = threads * _CPU_BLOCK_BYTES_PER_THREAD
        if CpuFlashRoute.supports(problem, fill):
            return CpuFlashRoute.plan(problem, limit_bytes, threads)
        return BlockwiseRoute.plan(problem, device_type, limit_bytes)
    if device_type == "cuda" and TritonRoute.supports(problem) and triton_is_usable():
        route = TritonRoute.plan(problem)
        return CudnnRoute(problem, route) if CudnnRoute.wins(problem) else route
    return BlockwiseRoute.plan(problem, device_type, _DEVICE_BLOCK_BYTES)
