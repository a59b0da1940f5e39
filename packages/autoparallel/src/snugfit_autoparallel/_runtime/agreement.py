"""What ranks tell each other, so that none goes on with another batch, plan or model than the rest."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from snugfit import BudgetError, SnugfitError
from snugfit_autoparallel._lower.collectives import Rank, all_gather

T = TypeVar("T")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE_BYTES = 1 << 22


def differing(
    facts: Sequence[object], rank: Rank, device: torch.device, number: int = 0
) -> tuple[int | None, int]:
    """The first of the facts that is not the same on all ranks, if any, and the first rank's `number`."""
    digests = [int.from_bytes(hashlib.sha256(repr(each).encode()).digest()[:7]) for each in facts]
    own = torch.tensor([*digests, number], device=device)
    *columns, numbers = all_gather(own, tuple(range(len(rank.mesh_shape))), rank).T.tolist()
    return next((at for at, column in enumerate(columns) if len(set(column)) > 1), None), numbers[0]


def checksum(tensor: torch.Tensor) -> object:
    """Exact sums of its bits, by first and by last index."""
    plain = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = torch.atleast_2d(plain.detach().view(_INTEGERS[plain.itemsize]))
    sums = (
        bits.sum(dims, dtype=bits.dtype) for dims in (list(range(1, bits.ndim)), list(range(bits.ndim - 1)))
    )
    return [hashlib.sha256(each.cpu().contiguous().numpy().tobytes()).digest() for each in sums]


def decided_by_first(decide: Callable[[], T]) -> T:
    """Only rank 0 decides, as a solver that is stopped by the clock gives each rank another answer."""
    box: list[Any] = [None]
    try:
        if dist.get_rank() == 0:
            box[0] = (decide(),)
    except Exception as error:
        box[0] = str(error), getattr(error, "minimum_bytes", None)
        raise
    finally:
        dist.broadcast_object_list(box, 0)
    answer: Any = box[0] or ("Rank 0 was interrupted.", None)
    if len(answer) == 1:
        return answer[0]  # type: ignore[no-any-return]
    raise SnugfitError(answer[0]) if answer[1] is None else BudgetError(answer[0], minimum_bytes=answer[1])


def first_ranks_value(
    like: torch.Tensor, make: Callable[[], torch.Tensor], device: torch.device
) -> torch.Tensor:
    """It passes through `device` in pieces, so it need not fit there."""
    is_first = dist.get_rank() == 0
    whole = (
        make().detach().contiguous() if is_first else torch.empty(like.shape, dtype=like.dtype, device="cpu")
    )
    for piece in whole.view(-1).view(torch.uint8).split(_PIECE_BYTES) if whole.numel() else ():
        dist.broadcast(moved := piece.to(device), 0)
        if not is_first:
            piece.copy_(moved)
    return whole
