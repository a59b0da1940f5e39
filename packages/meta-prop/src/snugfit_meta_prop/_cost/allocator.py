"""How many bytes an allocator counts for a request."""

from __future__ import annotations

import torch

from snugfit._graph.devices import in_blocks

_LARGE = 1 << 20


def rounded(device: torch.device, size: int) -> int:
    """The most that it can be, whatever the allocator has cached.

    CUDA's gives a request of over 1 MiB a whole cached block rather than
    split off a remainder of 1 MiB or less.
    """
    size = in_blocks(device, size)
    return size + _LARGE if size > _LARGE and device.type == "cuda" else size


def without_remainder(device: torch.device, size: int) -> int:
    """The least that it can be, for a size that `rounded` gave."""
    return size - _LARGE if size > 2 * _LARGE and device.type == "cuda" else size
