"""Shows that long work is under way, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS, _REFRESH_SECONDS = 2.0, 0.2


@contextmanager
def progress(title: str) -> Iterator[Callable[[float], None] | None]:
    """Gives a function to call with the fraction done, or None if nobody is looking."""
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield None
        return
    began = time.monotonic()
    due, width = began + _QUIET_SECONDS, 0

    def report(fraction: float) -> None:
        nonlocal due, width
        if (now := time.monotonic()) >= due:
            line = f"{title}: {now - began:.0f} s, {fraction:.0%} of this pass"
            due, width = now + _REFRESH_SECONDS, max(width, len(line))
            stream.write(f"\r{line:{width}}")
            stream.flush()

    try:
        yield report
    finally:
        if width:
            stream.write(f"\r{'':{width}}\r")
