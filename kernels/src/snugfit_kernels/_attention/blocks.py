"""Cutting a problem's batch and query axes into blocks whose temporaries are bounded."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from snugfit_kernels._attention.problem import Matrices
from snugfit_kernels._common.sizes import Sizes

Block = tuple[slice, ...]  # one slice for each batch axis, and one for the queries

# Temporaries of one block: about a core's L2 cache for each thread, and on a GPU enough to hide launches.
_CPU_BLOCK_BYTES_PER_THREAD = 2**20
_DEVICE_BLOCK_BYTES = 64 * 2**20
_MIN_ROWS = 16  # with fewer queries, reading the keys and values again outweighs the arithmetic
_MIN_SAVING = 0.1  # a cut that saves less than this share is not worth twice the calls


def limit_bytes(device_type: str, threads: int) -> int:
    return threads * _CPU_BLOCK_BYTES_PER_THREAD if device_type == "cpu" else _DEVICE_BLOCK_BYTES


def shrink_block(block: Sizes, cost: Callable[[Sizes], int], limit_bytes: int) -> Sizes:
    """Halve the axis that saves most, the outermost of equals, until `cost` is within the limit."""
    now = cost(block)
    while now > limit_bytes:
        floors = (1,) * (len(block) - 1) + (2 * _MIN_ROWS,)
        halved = [
            (*block[:axis], -(-size // 2), *block[axis + 1 :])
            for axis, size in enumerate(block)
            if size > floors[axis]
        ]
        best = min(halved, key=cost, default=block)
        if cost(best) > (1 - _MIN_SAVING) * now:
            break
        block, now = best, cost(best)
    return block


def iterate_blocks(extent: Sizes, block: Sizes, order: Iterable[int]) -> Iterator[Block]:
    """Every block of `extent`; `order` lists the axes from the slowest to the fastest."""
    axes = list(order)
    for starts in itertools.product(*(range(0, extent[axis], block[axis]) for axis in axes)):
        yield tuple(
            slice(start, start + block[axis]) for axis, start in sorted(zip(axes, starts, strict=True))
        )


def take(tensor: Tensor, block: Block) -> Tensor:
    """The part of an operand's view that `block` reads. Axes that broadcast, and later ones, stay whole."""
    return tensor[
        tuple(part if size > 1 else slice(None) for part, size in zip(block, tensor.shape, strict=False))
    ]


def count_in_block(operand: Matrices, block: Sizes) -> int:
    """The elements of `take(operand, block)`."""
    return math.prod(map(min, operand.sizes, block)) * math.prod(operand.sizes[len(block) :])
