"""The operator `snugfit::layer_norm`, over the last dimension, for narrow rows.

torch gives each row a block of threads, however short the row, and first copies a source that is not
contiguous. Here a program takes many rows, and reads them where they lie.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snugfit_kernels._common.launcher import Launch, Launcher, kernel_in
from snugfit_kernels._common.operator import define
from snugfit_kernels._common.rows import merged_rows
from snugfit_kernels._common.sizes import HALF_DTYPES, Sizes, allocated_bytes, wide_dtype
from snugfit_kernels._common.switch import UnlessItFails, uses_triton

WIDEST = 1024
# On an H100 these move 2.8 to 2.9 TB/s, or 2.3 where half precision is read across its rows.
_TILE, _TRANSPOSED_HEIGHT, _ELEMENTS_A_WARP = 4096, 64, 1024


def layer_norm_twin(source: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.layer_norm(source, source.shape[-1:], weight, bias, eps)


def has_layer_norm_kernel(width: int, dtypes: set[torch.dtype], device_type: str) -> bool:
    """It allocates only its result."""
    is_served = len(dtypes) == 1 and dtypes <= {torch.float32, *HALF_DTYPES}
    return is_served and 0 < width <= WIDEST and uses_triton(device_type)


def layer_norm_workspace(operands: Sequence[Tensor], device_type: str) -> int:
    """The twin copies those that have gaps, and keeps two numbers for each row."""
    source = operands[0]
    if has_layer_norm_kernel(source.shape[-1], {each.dtype for each in operands}, device_type):
        return 0
    rows = allocated_bytes(math.prod(source.shape[:-1]), wide_dtype(source.dtype), device_type)
    return 2 * rows + sum(each.nbytes for each in operands if not each.is_contiguous())


@functools.lru_cache(maxsize=1024)
def _launcher(shape: Sizes, strides: Sizes, weight_step: int, bias_step: int, *kinds: object) -> Launcher:
    """`kinds` is whatever else the compiled kernel depends on."""
    (sizes, steps), width, rows = merged_rows(shape, strides), shape[-1], math.prod(shape[:-1])
    padded = 1 << (width - 1).bit_length()
    height = max(_TILE // padded, _TRANSPOSED_HEIGHT if steps[-1] == 1 and padded <= 256 else 1)
    fixed = sizes, steps, rows, strides[-1], weight_step, bias_step, width, padded, height
    launch = Launch(-(-rows // height), fixed, min(height * padded // _ELEMENTS_A_WARP, 8), 1)
    return Launcher(kernel_in("_layer_norm.triton_kernels", "layer_norm_kernel"), [launch])


def _run(source: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    dtypes = {each.dtype for each in (source, weight, bias) if each is not None}
    if source.numel() and has_layer_norm_kernel(source.shape[-1], dtypes, source.device.type):
        _check(source, weight, bias)
        with UnlessItFails():
            return _in_tiles(source, weight, bias, eps)
    return layer_norm_twin(source, weight, bias, eps)


def _in_tiles(source: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    result = source.new_empty(source.shape)
    steps = (0 if each is None else each.stride(0) for each in (weight, bias))
    launcher = _launcher(source.shape, source.stride(), *steps, source.dtype, weight is None, bias is None)
    launcher((source, weight, bias, result), eps)
    return result


def _check(source: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    shapes = [tuple(each.shape) for each in (source, weight, bias) if each is not None]
    if not source.ndim or any(shape != source.shape[-1:] for shape in shapes[1:]):
        raise ValueError(f"layer_norm needs a source (..., C), and a weight and bias (C,), got {shapes}.")


def _new_result(source: Tensor, weight: Tensor | None, bias: Tensor | None, *_: object) -> Tensor:
    _check(source, weight, bias)
    return source.new_empty(source.shape)


define("layer_norm(Tensor input, Tensor? weight, Tensor? bias, float eps) -> Tensor", _run, _new_result)
