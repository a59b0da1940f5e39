"""Puts this thread's settings back after an interrupt."""

from __future__ import annotations

import sys
from typing import Any


def set_profiler(profiler: Any) -> None:
    """To what `sys.getprofile` returned. Before Python 3.12, that may be a `cProfile.Profile`."""
    sys.setprofile(profiler if callable(profiler) else None)
    if not callable(profiler) and hasattr(profiler, "enable"):
        profiler.enable()
