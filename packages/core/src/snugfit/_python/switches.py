"""Settings that all threads share, changed for as long as any of them needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Switch(Generic[T]):
    """The first hold notes `read()` and writes `changed` of it. The last to end writes it back."""

    def __init__(
        self, read: Callable[[], T], write: Callable[[T], object], changed: Callable[[T], T]
    ) -> None:
        self._read, self._write, self._changed = read, write, changed
        self._lock, self._holds, self._before = threading.RLock(), set[int](), list[T]()

    def as_the_user_has_it(self) -> T:
        with self._lock:
            return self._before[0] if self._before else self._read()

    def hold(self) -> Hold:
        hold = Hold(self._release)
        with self._lock:
            self._holds.add(id(hold))
            if not self._before:
                self._before.append(self._read())
                self._write(self._changed(self._before[0]))
        return hold

    def _release(self, key: int) -> None:
        with self._lock:
            self._holds.discard(key)
            if self._before and not self._holds:
                self._write(self._before[0])
                self._before.clear()


class Hold:
    """It also ends when it is dropped, so that neither an interrupt nor a failed backward pass keeps it."""

    def __init__(self, release: Callable[[int], None]) -> None:
        self._release = release

    def end(self) -> None:
        self._release(id(self))

    def __del__(self) -> None:
        if hasattr(self, "_release"):
            self.end()
