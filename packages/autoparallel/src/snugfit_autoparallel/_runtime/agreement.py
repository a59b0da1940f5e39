"""What ranks tell each other, so that none goes on with another batch, plan or model than the rest."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from snugfit.internal.ranks import Team, Topic
from snugfit_autoparallel._comm.courier import Courier

T = TypeVar("T")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE_BYTES = 1 << 22


def long_digest(fact: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7])


def checksum(tensor: torch.Tensor) -> object:
    """Exact sums of its bits, by first and by last index."""
    plain = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = torch.atleast_2d(plain.detach().view(_INTEGERS[plain.itemsize]))
    sums = (
        bits.sum(dims, dtype=bits.dtype) for dims in (list(range(1, bits.ndim)), list(range(bits.ndim - 1)))
    )
    return [hashlib.sha256(each.cpu().contiguous().numpy().tobytes()).digest() for each in sums]


def decided_by_first(team: Team, decide: Callable[[], T]) -> T:
    """Only one rank decides, as a solver that is stopped by the clock gives each rank another answer."""
    return team.collect([decide()] if team.is_first else [])[0][0]


def first_ranks_value(
    like: torch.Tensor, make: Callable[[], torch.Tensor], device: torch.device
) -> torch.Tensor:
    """It passes through `device` in pieces, so it need not fit there."""
    channel = (courier := Courier.current()).channel
    is_first, group = channel.rank == 0, courier.group([list(range(channel.size))])
    whole = (
        make().detach().contiguous() if is_first else torch.empty(like.shape, dtype=like.dtype, device="cpu")
    )
    channel.exchange(Topic.OBJECTS)  # Rank 0 may be slow to read it, or fail to.
    is_sent = whole.numel() and not channel.is_alone
    for piece in whole.view(-1).view(torch.uint8).split(_PIECE_BYTES) if is_sent else ():
        with channel.named_faults():
            dist.broadcast(moved := piece.to(device), 0, group)
        if not is_first:
            piece.copy_(moved)
    return whole
