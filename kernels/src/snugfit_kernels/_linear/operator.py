"""The operator `snugfit::linear`: a float32 linear layer on the tensor cores, as accurate as cuBLAS's.

Each operand is split into two tf32 numbers, and three of the four products are added up. The weight is split
once, into a workspace; the source as it is read.
"""

import functools
import math

import torch
from torch import Tensor

from snugfit_kernels._common.launcher import Launch, Launcher, kernel_in
from snugfit_kernels._common.operator import define
from snugfit_kernels._common.rows import merged_rows
from snugfit_kernels._common.sizes import Sizes, allocated_bytes
from snugfit_kernels._common.switch import UnlessItFails, capabilities, uses_triton

# The best of eleven on an H100: 60 TFLOP/s at a depth of 128 and 96 at 1,024, where cuBLAS has 40 and 45.
_HEIGHT, _WIDTH, _DEPTH, _GROUP, _WARPS, _STAGES = 128, 64, 32, 8, 4, 3


def linear_twin(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(source, weight, bias)


def has_linear_kernel(dtype: torch.dtype, device_type: str) -> bool:
    return dtype == torch.float32 and uses_triton(device_type) and _is_hopper()


def _is_hopper() -> bool:
    """On cards for games, three tf32 products are slower than one in float32. With no card, plan for one."""
    return all(each == (9, 0) for each in capabilities())


def linear_workspace(weight_shape: Sizes) -> int:
    columns, depth = weight_shape
    return allocated_bytes(2 * columns * _pitch(depth), torch.float32, "cuda")


def _pitch(depth: int) -> int:
    return -(-depth // _DEPTH) * _DEPTH


@functools.lru_cache(maxsize=1024)
def _launchers(
    shape: Sizes, strides: Sizes, columns: int, weight_strides: Sizes, bias_step: int | None
) -> tuple[Launcher, Launcher]:
    rows, depth = math.prod(shape[:-1]), shape[-1]
    sizes = columns, depth, _pitch(depth)
    split = Launch(-(-columns // _DEPTH) * -(-depth // _DEPTH), (*sizes, *weight_strides, _DEPTH), 4, 1)
    steps = strides[-1], *weight_strides, bias_step or 0
    fixed = *merged_rows(shape, strides), rows, *sizes, *steps, _HEIGHT, _WIDTH, _DEPTH, _GROUP
    product = Launch(-(-rows // _HEIGHT) * -(-columns // _WIDTH), fixed, _WARPS, _STAGES)
    return Launcher(kernel_in("_linear.triton_kernels", "split_kernel"), [split]), Launcher(
        kernel_in("_linear.triton_kernels", "linear_kernel"), [product]
    )


def _run(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = checked_shape(source, weight, bias)
    if source.numel() and weight.numel() and has_linear_kernel(source.dtype, source.device.type):
        with UnlessItFails():
            return _in_tiles(source, weight, bias, shape)
    return linear_twin(source, weight, bias).contiguous()


def _in_tiles(source: Tensor, weight: Tensor, bias: Tensor | None, shape: Sizes) -> Tensor:
    step, columns = None if bias is None else bias.stride(0), shape[-1]
    split, multiply = _launchers(source.shape, source.stride(), columns, weight.stride(), step)
    result, parts = source.new_empty(shape), weight.new_empty(2, columns, _pitch(source.shape[-1])).unbind()
    split((weight, *parts))
    multiply((source, weight, *parts, bias, result))
    return result


def checked_shape(source: Tensor, weight: Tensor, bias: Tensor | None) -> Sizes:
    suits = weight.ndim == 2 and source.shape[-1:] == weight.shape[1:] and source.dtype == weight.dtype
    if not suits or (bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype)):
        found = [(tuple(each.shape), each.dtype) for each in (source, weight, bias) if each is not None]
        raise ValueError(f"linear needs (..., K), (N, K) and (N,) of one dtype, got {found}.")
    return *source.shape[:-1], weight.shape[0]


define(
    "linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    _run,
    lambda source, weight, bias: source.new_empty(checked_shape(source, weight, bias)),
)
