"""Changes one of torch's settings for a moment, in a way that Ctrl-C cannot cut short."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def between(change: Callable[[], object], function: Callable[[], T], undo: Callable[[], object]) -> T:
    """`undo` must bear running twice, and after only a part of `change`.

    A context manager would not do: an interrupt can land in its `__enter__` or its `__exit__`.
    """
    try:
        change()
        result = function()
        undo()
    except BaseException:
        undo()
        raise
    return result
