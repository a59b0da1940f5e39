"""A command's processes, and their memory on the host."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil  # type: ignore[import-untyped, unused-ignore]

from snugfit_monitor._resident import own_record_bytes

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_OVERCOUNTED = "Proportional memory could not be read for some processes, so each counts all that it shares."
_TOO_SHORT = "The command ended before the first sample. The host figure is an upper bound for one process."


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """On Linux a process whose parent ends becomes our child instead of init's, and so stays in the tree."""
    if sys.platform != "linux":
        yield
        return
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


class Tree:
    """The descendants that this process gains from now on."""

    def __init__(self) -> None:
        self._us = psutil.Process()
        self._older = set(self._us.children(recursive=True))
        self._members: set[psutil.Process] = set()
        self._sampled_bytes = self._record_bytes = self._bound_bytes = 0
        self._overcounted = False
        self.returncodes: dict[int, int] = {}
        """Of the children that have ended."""

    @property
    def peak_bytes(self) -> int | None:
        """A sample's sum and one process's record are both at most the true peak."""
        return max(self._sampled_bytes, self._record_bytes) or self._bound_bytes or None

    @property
    def notes(self) -> list[str]:
        if self._sampled_bytes or self._record_bytes:
            return [_OVERCOUNTED] * self._overcounted
        return [_TOO_SHORT if self._bound_bytes else "No sample of host memory was taken."]

    def running(self) -> set[psutil.Process]:
        """Where orphans cannot be adopted, one that was seen before its parent ended is still followed."""
        found = set(self._us.children(recursive=True)) - self._older
        for orphan in self._members - found:
            with suppress(psutil.Error):
                found |= {orphan, *orphan.children(recursive=True)}
        self._members = {process for process in found if not self._has_ended(process)}
        return self._members

    def sample(self) -> set[int]:
        """Updates the peak, and gives the IDs of the processes."""
        known, processes = self._members, self.running()
        # Two things would count a page twice. A new process may still be in its parent's address space, and
        # one that ends during the sample leaves its share to those that are read after it.
        shares = {each: self._share_bytes(each) for each in processes & known if _has_own_memory(each)}
        total = sum(size for each, size in shares.items() if _has_own_memory(each))
        self._sampled_bytes = max(self._sampled_bytes, total)
        return {process.pid for process in processes}

    def collect(self, pid: int) -> bool:
        """Says whether the child `pid` has ended, and if so takes its exit code and its record."""
        if pid not in self.returncodes:
            ended, status, usage = os.wait4(pid, os.WNOHANG)
            if not ended:
                return False
            self.returncodes[pid] = os.waitstatus_to_exitcode(status)
            # The kernel's record is the highest of the child and all that it waited for, however brief.
            # It starts from our own at the fork, so one that is no higher says nothing but "at most".
            record = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            if record > (own_record_bytes() or 0):
                self._record_bytes = max(self._record_bytes, record)
            self._bound_bytes = max(self._bound_bytes, record)
        return True

    def _has_ended(self, process: psutil.Process) -> bool:
        try:
            # A process whose first thread has ended looks like a zombie while its others run.
            if process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                return False
            if process.is_running() and process.ppid() == self._us.pid:
                self.collect(process.pid)
        except psutil.AccessDenied:
            return False
        except (psutil.NoSuchProcess, ChildProcessError):
            pass
        return True

    def _share_bytes(self, process: psutil.Process) -> int:
        """Linux's proportional set size divides each page among the processes that have it."""
        with suppress(psutil.NoSuchProcess):
            with suppress(psutil.AccessDenied, AttributeError):
                return int(process.memory_full_info().pss)
            self._overcounted = True
            with suppress(psutil.AccessDenied):
                return int(process.memory_info().rss)
        return 0


def _has_own_memory(process: psutil.Process) -> bool:
    """Not while it ends, nor between `vfork` and `exec`, when every figure of it is its parent's."""
    try:
        figures = process.memory_info()
        with suppress(psutil.Error):
            if figures == psutil.Process(process.ppid()).memory_info():
                return False
        return bool(figures.rss)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
