"""Measures a call's peak from counters that are running anyway. Nothing is started or reset.

CUDA's allocator keeps one peak for the process. It is the call's own if it rose during the call, and only a
bound otherwise. The CPU's allocator keeps none, so there a call is measured only inside `snugfit.watch`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch

from snugfit._meter import RUNNING, CountedWindow, Level
from snugfit._torch_private import after_backward


class Measured(NamedTuple):
    peak_bytes: int
    budget_bytes: int | None
    """That call's. Under "auto" each call has its own."""


class Peaks:
    """The highest readings of some calls."""

    def __init__(self) -> None:
        self.calls = 0
        """How many were measured from start to end."""
        self.whole: Measured | None = None
        self.forward: Measured | None = None
        """Of forward passes, whether or not their backward passes were seen."""
        self.bound: Measured | None = None
        """Of the calls that stayed below an earlier peak."""


class Probe:
    """One call, from before it allocates to the end of its backward pass."""

    def __init__(
        self, window: CountedWindow, peaks: Peaks, budget_bytes: int | None, counts_all: bool
    ) -> None:
        """With `counts_all`, what was on the device before the call counts too."""
        self._window, self._peaks, self._budget_bytes = window, peaks, budget_bytes
        self._counts_all, self._most_bytes, self._is_counted = counts_all, 0, False

    def finish(self, results: Iterable[torch.Tensor]) -> None:
        """`results` are those that a backward pass may start from."""
        nodes = {each.grad_fn for each in results}
        self._window.read(partial(self._note, is_last=not nodes))
        for node in nodes:
            node.register_prehook(self._in_backward)  # type: ignore[union-attr]

    def extend(self) -> None:
        """The call is taken to last until now."""
        self._window.read(partial(self._note, is_last=True))

    def _in_backward(self, gradients: object) -> None:
        after_backward(self.extend)

    def _note(self, level: Level, is_last: bool) -> None:
        peaks, size = self._peaks, level.peak_bytes - (0 if self._counts_all else level.start_bytes)
        if level.is_exact:
            size = self._most_bytes = max(self._most_bytes, size)
        found = Measured(max(size, self._most_bytes), self._budget_bytes)
        if level.is_exact and is_last:
            peaks.whole = higher(peaks.whole, found)
            peaks.calls, self._is_counted = peaks.calls + (not self._is_counted), True
        elif level.is_exact:
            peaks.forward = higher(peaks.forward, found)
        elif is_last:
            peaks.bound = higher(peaks.bound, found)


def higher(*readings: Measured | None) -> Measured | None:
    return max(filter(None, readings), key=lambda each: each.peak_bytes, default=None)


def window_on(device: torch.device) -> CountedWindow | None:
    """None where nothing counts the device's memory."""
    if device.type == "cuda":
        try:
            return _CudaWindow(device)
        except (RuntimeError, KeyError):  # An allocator that was plugged in keeps no statistics.
            return None
    meters = (meter for meter, its in list(RUNNING.items()) if its == device)
    return next((meter.window() for meter in meters), None)


class _CudaWindow:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start_bytes, self._earlier_bytes = self._counters()
        self._latest_bytes = self._earlier_bytes

    def _counters(self) -> tuple[int, int]:
        """`max_memory_allocated` would flatten and sort all of the statistics first."""
        allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]

    def read(self, receive: Callable[[Level], None]) -> None:
        peak = self._counters()[1]
        if peak < self._latest_bytes:  # It has been reset, so a part of the window is lost.
            return
        self._latest_bytes = peak
        receive(Level(self._start_bytes, peak, peak > self._earlier_bytes or peak == self._start_bytes))
