"""Holds Python's garbage collector back while a plan is made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# So many new objects soon set off a full collection. Its second belongs to planning, not to a later step.
_MANY_OBJECTS = 150_000


@contextmanager
def without_collections() -> Iterator[None]:
    """Planning makes millions of small objects, and looking through them took a fifth of its time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
    # A program that has raised the threshold has no collection coming before that.
    if collecting and gc.get_count()[0] > max(_MANY_OBJECTS, gc.get_threshold()[0]):
        gc.collect()
