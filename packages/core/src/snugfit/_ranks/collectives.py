"""What a planner knows of the operators with which ranks exchange tensors.

Each takes `seconds`, its time on the links; `overlaps`; and `wait`. Where it `overlaps`, a plan may pass
False for `wait`. The call then only starts the work, and `finish` must come before its result is read or its
operands are written or freed.

All ranks must run the *ordered* ones in the same order, however often each is recomputed. The others gather a
weight or reduce its gradient, in which a rank can take part at any time.
"""

import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from snugfit._ranks.channel import Channel
from snugfit._torch_private import holders_of, storage_id, wait_for_collective

T = TypeVar("T")
ORDERED, ON_DEMAND = "snugfit_collectives", "snugfit_weights"
# On two busy cores it took up to 4 ms.
_MOST_RELEASE_SECONDS = 1.0


class Team(Protocol):
    """The ranks that run one call together. Their graphs have the same ordered collectives."""

    is_first: bool

    def collect(self, value: T) -> list[T]: ...


def is_collective(target: object) -> bool:
    return getattr(target, "namespace", None) in (ORDERED, ON_DEMAND)


def is_ordered(target: object) -> bool:
    return getattr(target, "namespace", None) == ORDERED


_UNDER_WAY: dict[int, tuple[Tensor, Tensor]] = {}
"""By the storage of each result: that and the operand, as the backend was given them."""


def started(start: Callable[[Tensor], Tensor], operand: Tensor) -> Tensor:
    """`start` is a functional collective of torch's. It is given a tensor that nothing else refers to."""
    own = operand.detach()
    with Channel.current().named_faults():
        result = start(own)
    _UNDER_WAY[storage_id(result)] = result, own
    return result.detach()


def finish(result: Tensor, *operands: Any) -> None:
    """A node's target. It has the operands only to keep them alive."""
    if (found := _UNDER_WAY.pop(storage_id(result), None)) is None:
        return
    with Channel.current().named_faults():
        wait_for_collective(found[0])
    if result.is_cpu:
        _until_released(found)


def finish_all() -> None:
    """Those of a pass that was cut short."""
    for result, _ in list(_UNDER_WAY.values()):
        finish(result)


def _until_released(tensors: tuple[Tensor, ...]) -> None:
    """Gloo's thread may hold them for a moment after it has ended, and a plan frees them at once."""
    deadline = time.monotonic() + _MOST_RELEASE_SECONDS
    while max(map(holders_of, tensors)) > 1 and time.monotonic() < deadline:
        time.sleep(0)
