"""Many threads may run a model at once, but tracing changes its attributes for a moment and must be alone."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class SharedLock:
    """A thread that waits to be alone goes before threads that come later."""

    def __init__(self) -> None:
        self._turn, self._changed, self._sharing = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._turn, self._changed:
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._turn:
            with self._changed:
                self._changed.wait_for(lambda: not self._sharing)
            yield
