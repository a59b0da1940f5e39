"""Sees each piece of Python that runs during a trace, through the interpreter's profile hook."""

import builtins
import datetime
import gc
import importlib
import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from snugfit.internal.calls import objects, set_profiler
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.dependencies import Dependencies
from snugfit_fx_tracing._guards.reach import View
from snugfit_fx_tracing._provenance import Author, author_of

_FILES = "the file system"
_UNREPEATABLE: dict[Any, str] = {
    **{each: "the clock" for each in vars(time).values() if callable(each) and each is not time.sleep},
    **dict.fromkeys((datetime.datetime.now, datetime.datetime.utcnow, datetime.date.today), "the clock"),
    **dict.fromkeys((io.open, os.stat, os.lstat, os.listdir, os.scandir, os.access, os.read), _FILES),
    os.urandom: "the system's random numbers",
    builtins.input: "the terminal",
}
# What these do has no bearing on the call's result.
_UNWATCHED_FILES = ("<frozen importlib", logging.__file__, warnings.__file__)


class FrameWatch:
    """`on_found` is called whenever `dependencies` may have grown."""

    def __init__(self, dependencies: Dependencies, on_found: Callable[[], None]) -> None:
        self._dependencies, self._on_found = dependencies, on_found
        self._seen: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._builtins = {*_UNREPEATABLE, *private.GETTERS}
        self._variables: set[str] = set()
        self._unwatched: FrameType | None = None
        self._outer: Any = None

    @property
    def seen(self) -> Collection[tuple[CodeType, dict[str, Any]]]:
        """The code that has run, each with its globals."""
        return self._seen.values()

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.getprofile()
        self._outer, hook = outer if callable(outer) else None, self._hook
        try:
            sys.setprofile(hook)
            yield
            if sys.getprofile() != hook:
                self._dependencies.blind_spots.append("state that a profiler inside it hid")
        finally:
            set_profiler(outer)
            self._unwatched = None

    def paused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, unwatched. The recorder makes a hundred calls for each of the model's."""

        def run(*args: Any) -> Any:
            hook = sys.getprofile()
            sys.setprofile(self._outer)
            try:
                return function(*args)
            finally:
                sys.setprofile(hook)

        return run

    def _hook(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._outer is not None:
            self._outer(frame, event, argument)
        if self._unwatched is not None:
            if frame is self._unwatched and event == "return":
                self._unwatched = None
                if not private.computes_with_symbols(frame):
                    self._on_found()  # A module that the call names may have been imported.
        elif event == "call":
            if (id(frame.f_code), id(frame.f_globals)) not in self._seen:
                self._enter(frame)
        elif event == "c_call" and argument in self._builtins:
            self._builtin(frame, argument)

    def _enter(self, frame: FrameType) -> None:
        code, table = frame.f_code, frame.f_globals
        # Libraries time the garbage collector, whose callbacks are no part of the call that it interrupts.
        is_collecting = any(getattr(each, "__code__", None) is code for each in gc.callbacks)
        if (
            is_collecting
            or code.co_filename.startswith(_UNWATCHED_FILES)
            or private.computes_with_symbols(frame)
        ):
            self._unwatched = frame
        elif code is importlib.import_module.__code__:
            self._dependencies.imported(frame.f_locals["name"])
        elif code is _LOOK_UP and frame.f_locals["self"] is os.environ:
            self._read_variable(frame.f_locals["key"])
        else:
            self._seen[id(code), id(table)] = code, table
            if table is vars(os) and code.co_qualname.startswith("_Environ."):
                self._dependencies.watch(_ENVIRONMENT)
            self._dependencies.ran(code, table)
            if author_of(code, table) not in (Author.TORCH, Author.SNUGFIT) or private.variables_with_results(
                table
            ):
                self._on_found()

    def _read_variable(self, name: object) -> None:
        """Only that one is watched: compilers set others as they work."""
        if isinstance(name, str) and name not in self._variables:
            self._variables.add(name)
            self._dependencies.watch(View(_variable, vars(os.environ)["encodekey"](name)))
            self._on_found()

    def _builtin(self, frame: FrameType, function: Any) -> None:
        caller: FrameType | None = frame
        while caller and author_of(caller.f_code, caller.f_globals) in _ON_BEHALF:
            if caller.f_code.co_name == "_run_traced":
                return
            caller = caller.f_back
        if caller is None or author_of(caller.f_code, caller.f_globals) is not Author.USER:
            return
        if function in private.GETTERS:
            self._builtins.remove(function)
            self._dependencies.settings.append(View(_setting, function))
        elif not _is_housekeeping(frame, caller):
            self._builtins.remove(function)
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._dependencies.blind_spots.append(f"{_UNREPEATABLE[function]} ({place})")


_ON_BEHALF = (Author.STANDARD, Author.NUMPY, Author.TORCH, Author.SNUGFIT)
_ENVIRONMENT = View(lambda table: [*table, *table.values()], vars(os.environ)["_data"])
_LOOK_UP = type(os.environ).__getitem__.__code__


def _variable(key: object) -> list[object]:
    return [_ENVIRONMENT.value.get(key)]


def _is_housekeeping(frame: FrameType, caller: FrameType) -> bool:
    """Torch reads clocks and source files for itself. Only `torch.load` does so for its caller."""
    while frame is not caller and frame.f_back is not None:
        if author_of(frame.f_code, frame.f_globals) is Author.TORCH:
            return frame.f_globals is not vars(torch.serialization)
        frame = frame.f_back
    return False


def _setting(getter: Callable[[], Any]) -> list[Any]:
    try:
        value = getter()
    except TypeError:
        return []
    return [value] * objects.is_scalar(type(value))


@contextmanager
def unwatched() -> Iterator[None]:
    hook = sys.getprofile()
    try:
        sys.setprofile(None)
        yield
    finally:
        set_profiler(hook)
