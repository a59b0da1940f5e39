"""Replaces an attribute of a class or module for one thread, for a while."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Handler = Callable[..., Any]


class ThreadPatch:
    """While a thread is inside `handled_by(handler)`, its calls become `handler(original, *args, **kwargs)`.

    Other threads reach the original, and the attribute is put back when the last thread leaves.
    """

    def __init__(self, owner: Any, name: str, *, static: bool = False) -> None:
        self._owner, self._name, self._static = owner, name, static
        self._local, self._lock, self._users = threading.local(), threading.Lock(), 0
        self._own: Any = None

    @contextmanager
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        previous = getattr(self._local, "handler", None)
        self._count(+1)
        self._local.handler = handler
        try:
            yield
        finally:
            self._local.handler = previous
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            if self._users == 1 and change > 0:
                self._install()
            elif self._users == 0 and self._own is None:
                delattr(self._owner, self._name)
            elif self._users == 0:
                setattr(self._owner, self._name, self._own)

    def _install(self) -> None:
        local, original = self._local, getattr(self._owner, self._name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            handler = getattr(local, "handler", None)
            return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

        self._own = vars(self._owner).get(self._name)
        setattr(self._owner, self._name, staticmethod(patched) if self._static else patched)


MODULE_CALLS = ThreadPatch(torch.nn.Module, "_call_impl")
"""A forward hook can neither replace a module's call nor be limited to one thread."""
