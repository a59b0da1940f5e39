"""Multiplies a step's gradients by the cotangent of its loss, which the plan took as 1.

It nearly always is 1, but asking a card would stall the host. So the number is sent for, and gradients are
multiplied on the card until it has arrived. That is at once whenever the host is the slower of the two, which
is when a launch for each gradient would cost time.
"""

import torch
from torch import Tensor

from snugfit_kernels.internal import scale_


class Scaling:
    def __init__(self, factor: Tensor) -> None:
        self._factor, self._is_one = factor, False
        self._coming: tuple[Tensor, torch.Event] | None = None
        if factor.is_cuda and not torch.cuda.is_current_stream_capturing():
            on_host = factor.to("cpu", non_blocking=True)
            self._coming = on_host, torch.cuda.current_stream(factor.device).record_event()

    def apply(self, gradient: Tensor) -> None:
        if self._coming is not None and self._coming[1].query():
            self._is_one, self._coming = self._coming[0].item() == 1, None
        if self._is_one:
            return
        if not self._factor.is_cpu and gradient.device == self._factor.device:
            scale_(gradient, self._factor)
        elif (number := self._factor.item()) != 1:
            gradient.mul_(number)
