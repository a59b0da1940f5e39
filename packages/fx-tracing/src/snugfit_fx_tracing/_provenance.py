"""Tells the user's code from libraries', and finds the line that an operator came from."""

import enum
import glob
import os
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

import snugfit
from snugfit.internal.calls import objects

_STANDARD = os.path.dirname(sysconfig.get_path("stdlib") + os.sep)
_OURS = (os.path.dirname(snugfit.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGES = ("autochunk", "autoparallel", "elixir_chunk", "fx_tracing", "kernels", "meta_prop", "monitor")
_ENGINE = {"snugfit", *(f"snugfit_{name}" for name in _PACKAGES)}


@cache
def is_standard(filename: str) -> bool:
    return filename.startswith((_STANDARD, "<frozen")) and not _is_installed(filename)


@cache
def is_library(filename: str) -> bool:
    is_known = _is_installed(filename) or is_standard(filename) or filename.startswith((*_OURS, _TORCH))
    return is_known or _is_recorded(filename)


class Author(enum.Enum):
    USER = enum.auto()
    PACKAGE = enum.auto()
    """Any other that is installed."""
    TORCH = enum.auto()
    NUMPY = enum.auto()
    STANDARD = enum.auto()
    SNUGFIT = enum.auto()


def author_of(code: CodeType | None, table: dict[str, Any]) -> Author:
    """Of code whose globals are `table`, or of the Python module that has those globals."""
    filename = code.co_filename if code else "<"
    if filename.startswith("<") and type(own := dict.get(table, "__file__")) is str:
        filename = own  # Generated code, such as the `__init__` of a dataclass.
    package = str(dict.get(table, "__name__")).partition(".")[0]
    if filename == "<" and package != "__main__":
        filename = next(
            iter(dict.get(table, "__path__") or ()), "<frozen>" if _is_native(table) else filename
        )
    return _author(filename, package)


def _is_native(table: dict[str, Any]) -> bool:
    name = str(dict.get(table, "__name__"))
    return name in sys.builtin_module_names or name.startswith("torch.")


@cache
def _author(filename: str, package: str) -> Author:
    if package in _ENGINE:
        return Author.SNUGFIT
    if not is_library(filename):
        return Author.USER
    if package in ("torch", "numpy"):
        return Author[package.upper()]
    return Author.STANDARD if is_standard(filename) else Author.PACKAGE


def file_of(cls: type) -> str:
    """A class of the user's can name a standard module that does not have it: `abc` or `types` if it was
    made by a call, and the profiler's `__main__` under `python -m cProfile`."""
    if cls.__module__ in sys.builtin_module_names:
        return "<frozen>"
    module = sys.modules.get(cls.__module__)
    filename = getattr(module, "__file__", None) or ""
    is_stray = is_standard(filename) and cls.__qualname__.partition(".")[0] not in vars(module)
    return "" if is_stray and objects.base_of(cls) else filename


def source_line() -> str | None:
    """The innermost line of the model's own code; failing that, of one of torch's modules."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None and frame.f_code.co_name != "_run_traced":
        filename = frame.f_code.co_filename
        if not _is_plumbing(filename):
            return f"{filename}:{frame.f_lineno}"
        if fallback is None and frame.f_code.co_name == "forward" and not filename.startswith(_OURS):
            fallback = f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def _is_recorded(filename: str) -> bool:
    """Whether an installer put it in another folder on the path, as `pip install --target` does.

    The user's own files may lie in that folder too, so only what a distribution lists counts.
    """
    folders = {os.path.join(os.path.abspath(each), "") for each in sys.path if isinstance(each, str)}
    return any(
        filename.removeprefix(folder).replace(os.sep, "/") in _recorded_in(folder)
        for folder in folders
        if filename.startswith(folder)
    )


@cache
def _recorded_in(folder: str) -> frozenset[str]:
    lines: list[str] = []
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with suppress(OSError):
            lines += Path(record).read_text("utf-8", "replace").splitlines()
    return frozenset(line.partition(",")[0] for line in lines)


@cache
def _is_plumbing(filename: str) -> bool:
    return filename.startswith((*_OURS, _TORCH)) or is_standard(filename)
