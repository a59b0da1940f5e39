"""A float32 master is its bfloat16 value plus 16 more bits. Where the values are on the device, only those
bits need to travel.

The remainder is the difference between the bit patterns of the two, as an int16. One difference does not fit:
that of a master which lies exactly half-way, and was rounded down. It comes back as the float32 just below.
"""

from dataclasses import dataclass, field

import torch

_VALUE_UNIT, _REMAINDER = 1 << 16, torch.iinfo(torch.int16)


@dataclass(frozen=True)
class Remainders:
    """What of one chunk's master the host has in that form."""

    parts: list[slice]
    """Those of the shard that are updated, each in pieces."""
    pieces: set[int] = field(default_factory=set)
    """Their numbers. Only the jobs themselves use it, so it is right even after an interrupted step."""


def remainder_in(master: torch.Tensor) -> torch.Tensor:
    """Where the host keeps it: in the first half of the memory that it stands for."""
    return master.view(torch.int16)[: len(master)]


def split(master: torch.Tensor, values: torch.Tensor, remainder: torch.Tensor) -> None:
    """`values` is `master` rounded. It spoils `master`."""
    bits = master.view(torch.int32).sub_(values.view(torch.int16), alpha=_VALUE_UNIT)
    remainder.copy_(bits.clamp_(_REMAINDER.min, _REMAINDER.max))


def join(master: torch.Tensor, values: torch.Tensor, remainder: torch.Tensor) -> None:
    master.view(torch.int32).copy_(remainder).add_(values.view(torch.int16), alpha=_VALUE_UNIT)
