"""Many threads may run a model at once, but tracing changes its attributes for a moment and must be alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class SharedLock:
    """A thread that waits to be alone goes before threads that come later. While alone, it may ask again."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        self._changed, self._sharing = threading.Condition(self._mutex), set[int]()
        self._owner: int | None = None

    @property
    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self.is_mine:
            yield
            return
        with self._mutex:
            self._changed.wait_for(lambda: self._owner is None)
            self._sharing.add(threading.get_ident())
        try:
            yield
        finally:
            self.leave()

    @contextmanager
    def alone(self) -> Iterator[None]:
        if self.is_mine:
            yield
            return
        with self._mutex:
            self._changed.wait_for(lambda: self._owner is None)
            self._owner = threading.get_ident()
            self._changed.wait_for(lambda: not self._sharing)
        try:
            yield
        finally:
            self.leave()

    def leave(self) -> None:
        """Gives up whatever this thread holds, if anything."""
        with self._mutex:
            self._sharing.discard(threading.get_ident())
            if self.is_mine:
                self._owner = None
            self._changed.notify_all()
