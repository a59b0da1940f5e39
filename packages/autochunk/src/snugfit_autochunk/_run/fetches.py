"""What generated code calls to have offloaded weights on the device, as plain tensors.

A plan holds nothing while it yields or runs a user's code. So a thread has at most one plan's weights, and
whichever thread resumes a step starts with none.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from torch import Tensor

from snugfit.internal.calls import Lease, lease_of, storage_id


class _Held(threading.local):
    def __init__(self) -> None:
        self.latest: Lease | None = None
        self.by_loops: list[Lease | None] = []


_HELD = _Held()


def fetch(*weights: Tensor) -> Sequence[Tensor]:
    """In place of those that were fetched last. The copies of the weights that come next start too."""
    release()
    lease = _HELD.latest = lease_of(weights)
    return weights if lease is None else lease.fetch()


def release() -> None:
    if (lease := _HELD.latest) is not None:
        lease.let_go()
        _HELD.latest = None


def fetch_for_loop(*weights: Tensor) -> Sequence[Tensor]:
    """If there is no room for them all, they are given back, and each trip fetches them in turn."""
    release()
    _HELD.by_loops.append(lease := lease_of(weights))
    return lease.fetch() if lease is not None and lease.has_room() else weights


def release_after_loop() -> None:
    if (lease := _HELD.by_loops[-1]) is not None:
        lease.let_go()
    _HELD.by_loops.pop()


def unshared(result: Tensor, weight: Tensor) -> Tensor:
    """A `reshape` that copies at one size may be a view at another, and would outlive its weight."""
    return result.clone() if storage_id(result) == storage_id(weight) else result


def _release_all() -> None:
    release()
    while _HELD.by_loops:
        release_after_loop()


def releasing(code: Callable[..., Any]) -> Callable[..., Any]:
    """An exception leaves nothing held."""

    def call(*inputs: Tensor) -> Any:
        try:
            return code(*inputs)
        except BaseException:
            _release_all()
            raise

    return call


def releasing_step(code: Callable[..., Generator[Any, Any, Any]]) -> Callable[..., Generator[Any, Any, Any]]:
    def step(*inputs: Tensor) -> Generator[Any, Any, Any]:
        try:
            yield from code(*inputs)
        except GeneratorExit:  # It holds nothing at a yield, and may be collected while another plan does.
            raise
        except BaseException:
            _release_all()
            raise

    return step
