"""Leaves torch and Python as they were, wherever Ctrl-C lands.

A `with` block cannot promise that: an interrupt inside `__enter__` or `__exit__` leaves its change half made.
So the state is noted before snugfit's work, and put back by force after an interrupt.
"""

import functools
import gc
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from snugfit._python.patches import handlers_now, restore_handlers
from snugfit._torch_private import TorchState

P = ParamSpec("P")
T = TypeVar("T")


class _Activity(threading.local):
    tracing = False
    """This thread is running a model's Python on tensors with no data."""


ACTIVITY = _Activity()


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        before = ThreadState()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            interrupt = interrupt_behind(error, before.handled)
            if interrupt is None:
                raise
            before.restore(error)
            if interrupt is error:
                raise
        raise interrupt

    return guarded


def interrupt_behind(error: BaseException, handled: BaseException | None) -> BaseException | None:
    """A block that was cut short may fail as it ends, and that error hides the interrupt.

    `handled` is what the caller was handling already, as a script that evaluates after Ctrl-C is.
    """
    stops = (each for each in _chain(error, handled) if isinstance(each, KeyboardInterrupt | SystemExit))
    return next(stops, None)


def must_propagate(error: Exception, handled: BaseException | None) -> bool:
    """No fallback may swallow an interrupt, or a warning that the user has made an error."""
    return isinstance(error, Warning) or interrupt_behind(error, handled) is not None


class ThreadState:
    def __init__(self) -> None:
        self.handled = sys.exception()
        self._torch, self._handlers = TorchState(), handlers_now()
        self._python = gc.isenabled(), warnings.filters, ACTIVITY.tracing
        self._profiler = sys.getprofile()

    def restore(self, error: BaseException) -> None:
        """Blocks that `error` left open end when they are collected, which must not be after this."""
        for each in _chain(error, self.handled):
            for frame, _ in traceback.walk_tb(each.__traceback__):
                _clear(frame)
                _clear(frame.f_back)  # A function that a handler stops as it returns is in no traceback.
        gc.collect()
        restore_handlers(self._handlers)
        self._torch.restore()
        collects, warnings.filters, ACTIVITY.tracing = self._python
        (gc.enable if collects else gc.disable)()
        if sys.getprofile() not in (None, self._profiler):
            set_profiler(self._profiler)


def _clear(frame: FrameType | None) -> None:
    """The user's own frames keep their variables, for a debugger."""
    if frame and frame.f_globals.get("__name__", "").startswith(("snugfit", "torch.", "contextlib")):
        with suppress(RuntimeError):  # It is still running.
            frame.clear()
            _ = frame.f_locals  # Before Python 3.13 this is a copy, which only a read renews.


def _chain(error: BaseException | None, end: BaseException | None) -> Iterator[BaseException]:
    while error is not None and error is not end:
        yield error
        error = error.__context__


def set_profiler(profiler: Any) -> None:
    """To what `sys.getprofile` returned. Before Python 3.12, that may be a `cProfile.Profile`."""
    sys.setprofile(profiler if callable(profiler) else None)
    if not callable(profiler) and hasattr(profiler, "enable"):
        profiler.enable()


def between(change: Callable[[], object], function: Callable[[], Any], undo: Callable[[], object]) -> Any:
    """Changes a setting around `function`. `undo` must bear running twice, or after half a `change`.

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
