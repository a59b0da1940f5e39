"""Cross-entropy with hard labels, row by row, in one pass over logits of any precision.

A row's target is `on` at its label, if that is one of the columns, plus `off` everywhere.

- `cross_entropy_rows` gives each row's loss, highest logit and log of its sum of `exp(logit - highest)`.
  With `partial`, for some of the classes, the first is `sum(target * logits)` instead.
- `cross_entropy_gradient` gives `(softmax - target) * scale` in the logits' dtype, with their rows' padding.
- `weigh_labels` multiplies a number for each row by its class's weight, or gives 0 if its label is ignored.
  It is what checks the labels.
"""

import math

import torch
from torch import Tensor

from snugfit_kernels._common.alignment import is_padded
from snugfit_kernels._common.operator import block_limit_bytes, define, shaped
from snugfit_kernels._common.sizes import (
    FLOAT_DTYPES,
    SCALAR_BYTES,
    Sizes,
    allocated_bytes,
    wide_dtype,
)
from snugfit_kernels._common.switch import UnlessItFails, uses_triton

_TILE, _STRIDED_ROWS, _WARPS = 4096, 32, 8


def cross_entropy_rows_twin(logits: Tensor, labels: Tensor, on: float, off: float) -> Tensor:
    logs = logits.log_softmax(1, wide_dtype(logits.dtype))
    losses = -on * logs.gather(1, labels[:, None])[:, 0]
    return losses - off * logs.sum(1) if off else losses


def cross_entropy_workspace(shape: Sizes, dtype: torch.dtype, is_gradient: bool, device_type: str) -> int:
    if _in_tiles(dtype, device_type) or not shape[0]:
        return 0
    wide, rows = wide_dtype(dtype), _block_rows(shape, dtype, device_type)
    columns, flags, column, picked, block = (
        allocated_bytes(count, each, device_type)
        for count, each in zip(
            (*[shape[0]] * 4, rows * shape[1]), (torch.int64, torch.bool, wide, dtype, wide), strict=True
        )
    )
    if is_gradient:
        passing = column + block * (dtype != wide)
    else:  # The CPU gathers half precision through float32, and a sum on CUDA may stage its parts.
        passing = max(picked + column * (dtype != wide), block * (1 + (device_type != "cpu")))
    return columns + flags + passing + 2 * SCALAR_BYTES


def weighing_workspace(count: int, device_type: str) -> int:
    columns = sum(allocated_bytes(count, dtype, device_type) for dtype in (torch.bool, torch.int64))
    return columns + 512 * (device_type != "cpu") + 64


def _in_tiles(dtype: torch.dtype, device_type: str) -> bool:
    return dtype != torch.float64 and uses_triton(device_type)


def _block_rows(shape: Sizes, dtype: torch.dtype, device_type: str) -> int:
    return max(min(shape[0], block_limit_bytes(device_type) // (shape[1] * wide_dtype(dtype).itemsize)), 1)


def _is_transposed(logits: Tensor) -> bool:
    return logits.stride(0) == 1 and logits.stride(1) > 1


def _like(part: Tensor, buffer: Tensor) -> Tensor:
    return shaped(buffer, part.shape[::-1]).T if _is_transposed(part) else shaped(buffer, part.shape)


def _exp_(block: Tensor) -> Tensor:
    """On an AMD EPYC, `exp_` took 0.8 ns an element and `exp2_` 0.18 ns."""
    return block.mul_(1 / math.log(2)).exp2_()


def _tile(logits: Tensor) -> tuple[int, int]:
    widest = _TILE // _STRIDED_ROWS if _is_transposed(logits) else _TILE
    width = min(1 << (logits.shape[1] - 1).bit_length(), widest)
    return _TILE // width, width


def _columns(labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """A column for each label, and whether it is only a stand-in."""
    columns = labels.clamp(0, classes - 1)
    return columns[:, None], columns != labels


def _rows(logits: Tensor, labels: Tensor, on: float, off: float, partial: bool) -> tuple[Tensor, ...]:
    results = _new_rows(logits, labels)
    if not len(logits):
        return results
    if _in_tiles(logits.dtype, logits.device.type):
        height, width = _tile(logits)
        layout = (*logits.shape, *logits.stride(), labels.stride(0), off != 0, partial, height, width)
        grid = (-(-len(logits) // height),)
        with UnlessItFails():
            from snugfit_kernels._cross_entropy.triton_kernels import rows_kernel

            rows_kernel[grid](logits, labels, *results, on, off, *layout, num_warps=_WARPS)
            return results
    picked, highest, log_total = results
    columns, missing = _columns(labels, logits.shape[1])
    picked.copy_(logits.gather(1, columns)[:, 0]).masked_fill_(missing, 0).mul_(on)
    rows = _block_rows(logits.shape, logits.dtype, logits.device.type)
    buffer = picked.new_empty(rows * logits.shape[1])
    for part, its_picked, its_highest, its_total in zip(
        *(t.split(rows) for t in (logits, *results)), strict=True
    ):
        block = _like(part, buffer).copy_(part)
        if off:
            its_picked.add_(torch.sum(block, 1, out=its_total), alpha=off)
        torch.amax(block, 1, out=its_highest).clamp_(min=torch.finfo(block.dtype).min)
        torch.sum(_exp_(block.sub_(its_highest[:, None])), 1, out=its_total)
    log_total.log_()
    if not partial:
        torch.sub(highest, picked, out=picked).add_(log_total)
    return results


def _gradient(
    logits: Tensor, labels: Tensor, highest: Tensor, log_total: Tensor, scale: Tensor, on: float, off: float
) -> Tensor:
    by_row = (labels, highest, log_total, scale)
    result = _new_gradient(logits, *by_row)
    if not len(logits):
        return result
    if _in_tiles(logits.dtype, logits.device.type):
        height, width = _tile(logits)
        grid = (-(-len(logits) // height) * -(-logits.shape[1] // width),)
        steps = (*logits.stride(), *result.stride(), *(each.stride(0) for each in by_row))
        with UnlessItFails():
            from snugfit_kernels._cross_entropy.triton_kernels import gradient_kernel

            gradient_kernel[grid](
                logits, *by_row, result, on, off, *logits.shape, *steps, height, width, num_warps=_WARPS
            )
            return result
    columns, missing = _columns(labels, logits.shape[1])
    amounts = highest.new_full(highest.shape, -on).masked_fill_(missing, 0)
    rows = _block_rows(logits.shape, logits.dtype, logits.device.type)
    buffer = None if logits.dtype == highest.dtype else highest.new_empty(rows * logits.shape[1])
    tensors = (logits, result, columns, *(each[:, None] for each in (amounts, highest, log_total, scale)))
    for part, target, column, amount, *shifts, factor in zip(*(t.split(rows) for t in tensors), strict=True):
        block = target if buffer is None else _like(part, buffer)
        _exp_(block.copy_(part).sub_(shifts[0]).sub_(shifts[1])).scatter_add_(1, column, amount)
        target.copy_((block.sub_(off) if off else block).mul_(factor))
    return result


def _check(logits: Tensor, labels: Tensor, *by_row: Tensor) -> None:
    if logits.ndim != 2 or not logits.shape[1] or any(t.shape != logits.shape[:1] for t in (labels, *by_row)):
        shapes = ", ".join(str(tuple(each.shape)) for each in (logits, labels, *by_row))
        raise ValueError(f"cross-entropy needs logits (N, C) with C > 0, and the rest (N,), got {shapes}.")
    wide = wide_dtype(logits.dtype)
    if logits.dtype not in FLOAT_DTYPES or labels.dtype != torch.int64 or {t.dtype for t in by_row} - {wide}:
        dtypes = ", ".join(str(each.dtype) for each in (logits, labels, *by_row))
        raise TypeError(
            f"cross-entropy needs floating logits, int64 labels and the rest {wide}, got {dtypes}."
        )


def _new_rows(logits: Tensor, labels: Tensor, *_: object) -> tuple[Tensor, ...]:
    _check(logits, labels)
    return tuple(logits.new_empty(labels.shape, dtype=wide_dtype(logits.dtype)) for _ in range(3))


def _new_gradient(
    logits: Tensor, labels: Tensor, highest: Tensor, log_total: Tensor, scale: Tensor, *_: object
) -> Tensor:
    _check(logits, labels, highest, log_total, scale)
    rows, classes = logits.shape
    pitch = logits.stride(0) if is_padded(logits, 1) else classes
    return logits.new_empty_strided((rows, classes), (1, rows) if _is_transposed(logits) else (pitch, 1))


def _weigh(values: Tensor, labels: Tensor, weight: Tensor | None, classes: int, ignore_index: int) -> Tensor:
    result = _new_weighed(values, labels, weight, classes)
    ignored = labels == ignore_index
    columns = labels.masked_fill(ignored, 0)
    if labels.is_cpu and len(labels):  # elsewhere, `gather` asserts on the device, as eager's loss does
        for label in map(int, columns.aminmax()):
            if not 0 <= label < classes:
                raise IndexError(f"Target {label} is out of bounds.")
    table = values.new_ones(1).expand(classes) if weight is None else weight
    return torch.gather(table, 0, columns, out=result).mul_(values).masked_fill_(ignored, 0)


def _new_weighed(values: Tensor, labels: Tensor, weight: Tensor | None, classes: int, *_: object) -> Tensor:
    tensors = [values, labels, *([] if weight is None else [weight])]
    rows, dtype = (labels.numel(),), wide_dtype(values.dtype)
    expected = [(rows, dtype), (rows, torch.int64), ((classes,), dtype)][: len(tensors)]
    if (found := [(tuple(each.shape), each.dtype) for each in tensors]) != expected:
        raise ValueError(f"weigh_labels needs {expected}, got {found}.")
    return values.new_empty(rows)


define(
    "cross_entropy_rows(Tensor logits, Tensor labels, float on, float off, bool partial)"
    " -> (Tensor, Tensor, Tensor)",
    _rows,
    _new_rows,
)
define(
    "cross_entropy_gradient(Tensor logits, Tensor labels, Tensor highest, Tensor log_total, Tensor scale,"
    " float on, float off) -> Tensor",
    _gradient,
    _new_gradient,
)
define(
    "weigh_labels(Tensor values, Tensor labels, Tensor? weight, SymInt classes, int ignore_index) -> Tensor",
    _weigh,
    _new_weighed,
)
