"""Stops making traces or plans for many sizes where none turns out to serve a second size."""

from weakref import WeakKeyDictionary


class Backoff:
    """After a few that were of no use, it waits twice as many calls before each further try."""

    def __init__(self, free_tries: int = 3) -> None:
        self._free_tries = free_tries
        self._unused: WeakKeyDictionary[object, object] = WeakKeyDictionary()
        self._failures = self._waited = 0

    def is_due(self) -> bool:
        self._waited += 1
        return self._failures < self._free_tries or self._waited > 2 << self._failures - self._free_tries

    def note_made(self, made: object | None, sizes: object) -> None:
        """None if it could not be made."""
        self._failures, self._waited = self._failures + 1, 0
        if made is not None:
            self._unused[made] = sizes

    def note_use(self, made: object, sizes: object) -> None:
        if self._unused.get(made, sizes) != sizes:
            del self._unused[made]
            self._failures = max(self._failures - 1, 0)
