"""What the kernels' rules share. They tell snugfit about a kernel with only what any plugin can use."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.plugin import Axis, Cost, Derivative, OpCall, Rates, TensorMetadata, results_of

# A call of one of our operators goes through Python and Triton's launcher.
LAUNCHES = 4
# A twin that works in blocks makes about this many calls.
BLOCK_LAUNCHES = 40


@dataclass(frozen=True)
class Rules:
    """Those of one operator. The first two are also given the call's first result."""

    axes: Callable[[OpCall, TensorMetadata], Iterable[Axis]]
    cost: Callable[[OpCall, TensorMetadata, Rates], Cost]
    derivative: Callable[[OpCall], Derivative | None] = lambda call: None


def on_meta(value: Any) -> Any:
    """Arguments, with meta tensors where they have metadata."""
    if isinstance(value, TensorMetadata):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
    return [on_meta(each) for each in value] if isinstance(value, list | tuple) else value


def is_contiguous(value: TensorMetadata) -> bool:
    steps = (math.prod(value.shape[dim + 1 :]) for dim in range(value.ndim))
    pairs = zip(value.shape, value.stride, steps, strict=True)
    return not value.numel or all(size == 1 or stride == step for size, stride, step in pairs)


def moving_seconds(call: OpCall, rates: Rates, workspace_bytes: int = 0) -> float:
    return rates.moving_seconds([*call.inputs, *results_of(call)], workspace_bytes)


def again(emit: Any, op: Any, named: dict[str, Any], **changes: Any) -> Any:
    return emit(op, *{**named, **changes}.values())
