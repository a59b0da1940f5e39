"""Keeps the highest value of a figure that can only be polled."""

import threading
from collections.abc import Callable
from contextlib import suppress

_INTERVAL_SECONDS = 0.01


class UnknownError(Exception):
    """A figure cannot be read. The message says why, for the user."""


class Sampler:
    """Calls `read` at the start, at the end, and from a background thread in between."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._highest = 0
        self._why_unknown: str | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="snugfit-monitor", daemon=True)

    def start(self) -> None:
        try:
            self._sample()
        except UnknownError as error:
            self._why_unknown = str(error)
        else:
            self._thread.start()

    def stop(self) -> tuple[int | None, tuple[str, ...]]:
        """The highest sample and no notes, or None and the reason."""
        if self._why_unknown is not None:
            return None, (self._why_unknown,)
        self._done.set()
        self._thread.join()
        try:
            self._sample()
        except UnknownError as error:
            return None, (str(error),)
        return self._highest, ()

    def _poll(self) -> None:
        while not self._done.wait(_INTERVAL_SECONDS):
            with suppress(UnknownError):  # A lasting failure shows in the last sample.
                self._sample()

    def _sample(self) -> None:
        self._highest = max(self._highest, self._read())
