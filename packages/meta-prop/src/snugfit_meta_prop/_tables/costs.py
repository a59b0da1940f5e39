"""The tables of what a call costs, and the copies that kernels of every family make of their operands."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from snugfit.internal.calls import uses_tf32
from snugfit.internal.devices import card_of, hardware
from snugfit.internal.layouts import HALF, is_contiguous
from snugfit.plugin import OpCall, Rates, TensorMetadata

Outputs = Sequence[TensorMetadata]


class Perhaps(int):
    """The size of a temporary that is an upper bound: it depends on values, or on a library's choice."""


class Guess(Perhaps):
    """A size that measurements do not bear out, or that none was made of. It leaves a plan unverified."""


TEMPORARIES: dict[Any, Callable[[OpCall, Outputs], list[int] | None]] = {}
"""The sizes of the allocations, besides its outputs, that are alive at a kernel's peak."""
UNEVEN: set[Any] = set()
"""Operators for which a library chooses a kernel by the sizes, so that a smaller call may take more."""
FLOPS: dict[Any, Callable[[OpCall, TensorMetadata], int]] = {}
WORK: dict[Any, Callable[[OpCall, TensorMetadata, Rates, int, float], float]] = {}
"""A kernel's seconds, from its first output, the device's rates, its FLOPs and the time to move its bytes."""


BEYOND_TRACED: dict[Any, Callable[[OpCall, TensorMetadata], int]] = {}
"""What autograd's own backward formula takes beyond the traced one, given the call's largest tensor."""


def copies(tensors: Sequence[TensorMetadata]) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not is_contiguous(tensor)]


def perhaps(sizes: Iterable[int]) -> list[int]:
    return list(map(Perhaps, sizes))


def largest(stages: Iterable[list[int]], device: torch.device) -> list[int]:
    """The one that takes the most once the allocator has rounded each of its sizes."""
    return max(stages, key=lambda sizes: sum(map(hardware(device).rounded, sizes)), default=[])


def transposing_tile(tensors: Sequence[TensorMetadata]) -> list[int]:
    """The CPU transposes a matrix through a buffer of 60 × 60 elements, or 120 × 120 bytes."""
    turned = (t for t in tensors if t.ndim == 2 and t.stride == (1, t.shape[0]) and not is_contiguous(t))
    if not any(each.device.type == "cpu" and each.numel >= 3600 for each in turned):
        return []
    return [Perhaps(3600 * max(each.dtype.itemsize if each.dtype.itemsize > 1 else 4 for each in tensors))]


def wide_itemsize(tensor: TensorMetadata) -> int:
    """The size of an element in the dtype that kernels accumulate in."""
    return max(tensor.dtype.itemsize, 4)


def own_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """The sizes of the allocations alive at the kernel's peak; None if the operator has no entry."""
    return TEMPORARIES[call.op](call, outputs) if call.op in TEMPORARIES else None


def peak_flops(rates: Rates, tensor: TensorMetadata, kind: str) -> float:
    if tensor.device.type == "cuda" and not card_of(tensor.device).is_ampere_or_later:
        return rates.half_flops if tensor.dtype is torch.float16 else rates.fp32_flops
    if tensor.dtype in HALF:
        return rates.half_flops
    if tensor.dtype == torch.float32 and tensor.device.type == "cuda" and uses_tf32(kind):
        return rates.half_flops / 2
    return rates.fp32_flops


def is_on_cpu(outputs: Outputs) -> bool:
    return outputs[0].device.type == "cpu"


def normalising_flops(call: OpCall, output: TensorMetadata) -> int:
    return 5 * call.inputs[0].numel
