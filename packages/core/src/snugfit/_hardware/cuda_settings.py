"""The settings of CUDA that one call changes, for its forward pass and again for its backward pass."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from snugfit._hardware.cuda_allocator import EXPANDING, is_caching
from snugfit._hardware.devices import hardware
from snugfit._python.switches import Hold, Switch
from snugfit._torch_private import after_backward, set_cudnn_benchmark

# cuDNN's search tries its algorithms in one workspace as large as the hungriest wants, or as is free.
_UNSEARCHED = Switch(lambda: torch.backends.cudnn.benchmark, set_cudnn_benchmark, lambda _: False)
# A call has reserved up to twice its peak. Below the size, asking what is free would cost more than it saves.
_MOST_RESERVED, _SMALL_BYTES = 2.5, 32 << 20


class CudaSettings:
    """A call that has plenty of room, and no size to keep to, changes nothing."""

    def __init__(self) -> None:
        self._holds: dict[Switch[Any], Hold] = {}

    def __bool__(self) -> bool:
        return bool(self._holds)

    def prepare(self, device: torch.device, peak_bytes: int, is_bounded: bool) -> None:
        """For what is about to run. `is_bounded` says that the budget is not simply what is free."""
        if device.type != "cuda":
            return
        if is_bounded and _UNSEARCHED not in self._holds and _UNSEARCHED.as_the_user_has_it():
            self._holds[_UNSEARCHED] = _UNSEARCHED.hold()
        if EXPANDING not in self._holds and _is_short(device, peak_bytes):
            self._holds[EXPANDING] = EXPANDING.hold()

    def resume_in_backward(self, results: Iterable[torch.Tensor]) -> None:
        for node in {each.grad_fn for each in results} - {None}:
            node.register_prehook(partial(_hold_until_the_end, list(self._holds)))  # type: ignore[union-attr]

    def restore(self) -> None:
        while self._holds:
            self._holds.popitem()[1].end()


def _is_short(device: torch.device, peak_bytes: int) -> bool:
    if peak_bytes < _SMALL_BYTES or not is_caching() or torch.cuda.is_current_stream_capturing():
        return False
    return hardware(device).free_bytes() < _MOST_RESERVED * peak_bytes


def _hold_until_the_end(switches: Iterable[Switch[Any]], gradients: object) -> None:
    for switch in switches:
        after_backward(switch.hold().end)
