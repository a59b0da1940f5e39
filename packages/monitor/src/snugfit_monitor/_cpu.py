"""The peak of torch's CPU allocator, from its own record of allocations and frees.

The record is readable only once it has stopped, and a process has only one. So each start or stop of a
meter ends the running record, gives its events to every open meter, and begins another.
"""

import threading
import time
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from snugfit import SnugfitError
from snugfit.internal.meters import Level
from snugfit.plugin import Reading
from snugfit_monitor import _torch_private
from snugfit_monitor._resident import resident_reader
from snugfit_monitor._sampler import Sampler

_lock = threading.Lock()
_open: list["CpuMeter"] = []


class CpuMeter:
    def __init__(self) -> None:
        self._blocks: dict[int, int] = {}
        self._live_bytes = self._peak_bytes = 0
        self._missed_events = False
        self._owner = threading.get_ident()
        self._resident = Sampler(resident_reader())
        self._history = _History()

    def start(self) -> None:
        with _lock:
            _check_can_start()
            _drain()
            _torch_private.start_recording()
            _open.append(self)
        self._resident.start()

    def stop(self) -> Reading:
        if self._owner != threading.get_ident():
            raise SnugfitError("A CPU watch must end in the thread that started it.")
        resident_bytes, notes = self._resident.stop()
        with _lock:
            try:
                _drain()
            finally:
                _open.remove(self)
                self._history.close()
            if _open and not _torch_private.profiler_is_running():
                _torch_private.start_recording()
        if self._missed_events:
            raise SnugfitError(
                "The CPU peak is unknown: the watch needs torch's profiler, and the block used it too. "
                "Profile and watch in separate runs."
            )
        return Reading(peak_bytes=self._peak_bytes, resident_bytes=resident_bytes, notes=notes)

    def window(self) -> "_Window | None":
        is_seen = self._history.owner == threading.get_ident()
        return _Window(self._history, time.time_ns()) if is_seen else None

    def catch_up(self) -> None:
        with _lock:
            is_able = self._owner == threading.get_ident() and not _torch_private.in_backward()
            if self._history.waiting and is_able and _torch_private.is_recording():
                _drain()
                _torch_private.start_recording()

    def _count(self, events: Iterable[tuple[int, int, int]]) -> None:
        for address, size_bytes, at in events:
            # A free counts only for a block that this meter saw allocated, at the size that it saw. An
            # address that is allocated twice was freed in between, by a thread that is not recorded.
            self._live_bytes -= self._blocks.pop(address, 0)
            if size_bytes > 0:
                self._blocks[address] = size_bytes
                self._live_bytes += size_bytes
                self._peak_bytes = max(self._peak_bytes, self._live_bytes)
            self._history.times.append(at)
            self._history.levels.append(self._live_bytes)


class _History:
    """A meter's live bytes after each event. A read waits until the events before it have been counted."""

    def __init__(self) -> None:
        self.times, self.levels = array("q", [0]), array("q", [0])
        self.waiting: list[tuple[int, int, Callable[[Level], None]]] = []
        self.owner: int | None = threading.get_ident()

    def answer(self) -> None:
        waiting, self.waiting = self.waiting, []
        for start, end, receive in waiting:
            first, last = bisect_right(self.times, start) - 1, bisect_right(self.times, end)
            if levels := self.levels[first:last]:  # There are none if the clock was set back.
                receive(Level(levels[0], max(levels)))

    def close(self) -> None:
        """A call's autograd graph may keep its window long after the watch."""
        self.owner, self.waiting = None, []
        del self.times[:], self.levels[:]


class _Window(NamedTuple):
    history: _History
    start: int

    def read(self, receive: Callable[[Level], None]) -> None:
        if self.history.owner == threading.get_ident():
            self.history.waiting.append((self.start, time.time_ns(), receive))


def _check_can_start() -> None:
    if _torch_private.profiler_is_running() and not (_open and _torch_private.is_recording()):
        raise SnugfitError(
            "Cannot watch the CPU while torch's profiler is running: the watch needs it, and a process "
            "has only one. Profile and watch in separate runs."
        )
    if _open and _open[0]._owner != threading.get_ident():
        raise SnugfitError(
            "Cannot watch the CPU from two threads at once: the watch needs torch's profiler, and a process "
            "has only one. Let the other watch end first."
        )
    if _open and _torch_private.in_backward():
        # Autograd puts back the profiler state that it began with, which would undo the new record.
        raise SnugfitError("Cannot nest a CPU watch inside a backward pass. Put it around `backward()`.")


def _drain() -> None:
    if _open:
        events = _torch_private.stop_recording()
        for meter in _open:
            meter._count(events or ())
            meter._missed_events |= events is None
            if meter._missed_events:
                meter._history.close()
            meter._history.answer()
