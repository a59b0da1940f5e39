"""How many bytes an allocator counts for a request."""

from __future__ import annotations

import torch

_BLOCK, _LARGE = 512, 1 << 20


def rounded(device: torch.device, size: int) -> int:
    """The most that it can be, whatever the allocator has cached.

    CUDA's rounds up to 512 bytes, and gives a request of over 1 MiB a whole cached block rather than
    split off a remainder of 1 MiB or less.
    """
    if device.type != "cuda":
        return size
    size = -(-size // _BLOCK) * _BLOCK
    return size + _LARGE if size > _LARGE else size
