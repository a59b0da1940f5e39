"""What the operators share: their definition, and the blocks that their plain steps work in."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from snugfit_kernels._common.sizes import Sizes

# Not torch.library.custom_op, which wraps every call in more layers of Python.
LIBRARY = torch.library.Library("snugfit", "FRAGMENT")
# A workspace depends on strides, so a compiler has to keep those that were planned for.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines an operator whose first argument is a tensor, and which autograd does not differentiate."""
    name = schema.partition("(")[0]

    def guarded(first: Tensor, *rest: Any) -> Any:
        tensors = [first]
        for each in rest:
            tensors += [
                item for item in (each if isinstance(each, list) else [each]) if isinstance(item, Tensor)
            ]
        device = common_device(name, tensors)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise NotImplementedError(
                f"snugfit::{name} has no backward, and an input requires a gradient. "
                "Call it under torch.no_grad()."
            )
        with torch.cuda.device_of(first):  # Triton launches on the current device
            if not torch.is_autocast_enabled(device.type):
                return run(first, *rest)
            with torch.autocast(device.type, enabled=False):  # the operands' dtypes are final
                return run(first, *rest)

    # torch.compile cannot take an operator that returns the tensor which it wrote into.
    LIBRARY.define(schema, tags=() if name.endswith("_") else _TAGS)
    LIBRARY.impl(name, guarded, "CompositeExplicitAutograd")
    torch.library.register_fake(f"snugfit::{name}", fake, lib=LIBRARY)


def common_device(name: str, tensors: list[Tensor]) -> torch.device:
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"{name} needs its operands on one device, got {device} and {tensor.device}.")
    return device


def block_limit_bytes(device_type: str) -> int:
    """A block's temporaries: half a core's L2 cache for each thread, or enough to hide a GPU's launches."""
    return torch.get_num_threads() * 2**19 if device_type == "cpu" else 32 * 2**20


def leading_block(shape: Sizes, most: int) -> Sizes:
    """The largest block of at most `most` elements, but at least one, that is whole in its last axes."""
    block: list[int] = []
    for size in reversed(shape):
        block.insert(0, max(min(size, most // math.prod(block)), 1))
    return tuple(block)


def blocks_of(shape: Sizes, block: Sizes) -> Iterator[tuple[slice, ...]]:
    axes = zip(shape, block, strict=True)
    return itertools.product(*([slice(at, at + step) for at in range(0, size, step)] for size, step in axes))


def shaped(buffer: Tensor, shape: Sizes) -> Tensor:
    """The start of a flat buffer as a contiguous tensor."""
    return buffer[: math.prod(shape)].view(shape)
