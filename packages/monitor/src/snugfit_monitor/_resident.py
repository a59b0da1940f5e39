"""This process's resident memory."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import psutil  # type: ignore[import-untyped, unused-ignore]

from snugfit_monitor._sampler import UnknownError

_STATUS = Path("/proc/self/status")


def resident_reader() -> Callable[[], int]:
    """A function that gives the resident bytes, or the process's record if that was set since this call.

    The record catches a spike between two samples. Only Linux tells it, and not through psutil.
    """
    if sys.platform != "linux":
        return lambda: int(psutil.Process().memory_info().rss)
    old_record_bytes = _status().get("VmHWM", 0)

    def read() -> int:
        status = _status()
        if not status.get("VmRSS"):
            raise UnknownError(f"Resident memory is read from {_STATUS}, which this system does not provide.")
        record_bytes = status.get("VmHWM", 0)
        return record_bytes if record_bytes > old_record_bytes else status["VmRSS"]

    return read


def own_record_bytes() -> int | None:
    """The most that this process has had resident."""
    return _status().get("VmHWM")


def _status() -> dict[str, int]:
    try:
        text = _STATUS.read_text("ascii", "replace")
    except OSError:
        return {}
    return {name: int(kib) * 1024 for name, kib in re.findall(r"(VmRSS|VmHWM):\s*(\d+) kB", text)}
