"""A gap that a plugin makes on purpose, to do something that no graph can hold."""

from collections.abc import Callable
from typing import TypeVar

from snugfit._python.patches import ThreadPatch

T = TypeVar("T")


class _Tracer:
    @staticmethod
    def run(reason: str, function: Callable[[], T]) -> T:
        """A thread that traces replaces this."""
        return function()


UNTRACED_CALLS = ThreadPatch(_Tracer, "run", static=True)


def run_untraced(reason: str, function: Callable[[], T]) -> T:
    """`function()` as a gap: it runs once in each call, on real tensors, and is never undone or replayed.

    The code after it also runs once in each call. `reason` goes into the warning, as in "the logger is used".
    Outside a fitted call, `function` simply runs.
    """
    return _Tracer.run(reason, function)
