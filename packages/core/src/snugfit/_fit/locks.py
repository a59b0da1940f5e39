"""Many threads may run a model at once, but tracing changes its attributes for a moment and must be alone."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class SharedLock:
    """A thread that waits to be alone goes before threads that come later. While alone, it may ask again."""

    def __init__(self) -> None:
        self._turn, self._changed, self._sharing = threading.Lock(), threading.Condition(), 0
        self._owner: int | None = None

    @property
    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self.is_mine:
            yield
            return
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
        if self.is_mine:
            yield
            return
        with self._turn:
            with self._changed:
                self._changed.wait_for(lambda: not self._sharing)
            self._owner = threading.get_ident()
            try:
                yield
            finally:
                self._owner = None
