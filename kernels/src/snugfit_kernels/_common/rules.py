"""What the kernels' rules share. They tell snugfit about a kernel with only what any plugin can use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from snugfit.plugin import Axis, Cost, Derivative, OpCall, Rates, TensorMetadata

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


@lru_cache(maxsize=1 << 12)
def results_of(call: OpCall) -> list[TensorMetadata]:
    found = call.op(*on_meta(list(call.named().values())))
    tensors = found if isinstance(found, tuple) else [found]
    return [TensorMetadata.of(each)._replace(device=call.inputs[0].device) for each in tensors]


def moving_seconds(call: OpCall, rates: Rates, workspace_bytes: int = 0) -> float:
    return rates.moving_seconds([*call.inputs, *results_of(call)], workspace_bytes)


def again(emit: Any, op: Any, named: dict[str, Any], **changes: Any) -> Any:
    return emit(op, *{**named, **changes}.values())
