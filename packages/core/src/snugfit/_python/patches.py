"""Replaces an attribute of a class or module for one thread, for a while."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

Handler = Callable[..., Any]
_ABSENT: Any = object()
_LOCK = threading.RLock()
_INSTALLED: dict[ThreadPatch, Any] = {}
"""With what the owner itself had under that name."""
_ALL: weakref.WeakSet[ThreadPatch] = weakref.WeakSet()


class ThreadPatch:
    """While a thread is inside `handled_by(handler)`, its calls become `handler(original, *args, **kwargs)`.

    Other threads reach the original, and the attribute is put back when the last thread leaves.
    """

    def __init__(self, owner: Any, name: str, *, static: bool = False) -> None:
        self._owner, self._name, self._static = owner, name, static
        self._handlers: dict[int, Handler | None] = {}
        with _LOCK:
            _ALL.add(self)

    @contextmanager
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        previous = self._handlers.get(threading.get_ident(), _ABSENT)
        try:
            self._set(handler)
            yield
        finally:
            self._set(previous)

    def _set(self, handler: Handler | None) -> None:
        """If an interrupt cuts this short, calling it again completes it."""
        with _LOCK:
            if handler is _ABSENT:
                self._handlers.pop(threading.get_ident(), None)
            else:
                self._handlers[threading.get_ident()] = handler
            if self._handlers and self not in _INSTALLED:
                replacement = self._replacement(getattr(self._owner, self._name))
                _INSTALLED[self] = vars(self._owner).get(self._name, _ABSENT)
                setattr(self._owner, self._name, replacement)
            elif not self._handlers and self in _INSTALLED:
                if _INSTALLED[self] is not _ABSENT:
                    setattr(self._owner, self._name, _INSTALLED[self])
                elif self._name in vars(self._owner):
                    delattr(self._owner, self._name)
                del _INSTALLED[self]

    def _replacement(self, original: Any) -> Any:
        handlers = self._handlers

        def patched(*args: Any, **kwargs: Any) -> Any:
            handler = handlers.get(threading.get_ident())
            return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

        return staticmethod(patched) if self._static else patched


def handlers_now() -> dict[ThreadPatch, Handler | None]:
    """This thread's."""
    thread = threading.get_ident()
    return {patch: patch._handlers[thread] for patch in [*_INSTALLED] if thread in patch._handlers}


def restore_handlers(handlers: Mapping[ThreadPatch, Handler | None]) -> None:
    with _LOCK:
        for patch in [*_INSTALLED, *_ALL]:
            patch._set(handlers.get(patch, _ABSENT))


def patched_names() -> set[tuple[int, str]]:
    """The id of each owner, and of a module's dict, with the attribute that comes and goes."""
    with _LOCK:
        modules = [patch for patch in _ALL if isinstance(patch._owner, ModuleType)]
        return {(id(x._owner), x._name) for x in _ALL} | {(id(vars(x._owner)), x._name) for x in modules}


MODULE_CALLS = ThreadPatch(torch.nn.Module, "_call_impl")
"""A forward hook can neither replace a module's call nor be limited to one thread."""
