"""Tells the user's code from libraries', and finds the line that an operator came from."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import cache
from types import FrameType

import torch

import snugfit

_STANDARD = os.path.dirname(sysconfig.get_path("stdlib") + os.sep)
_OURS = (os.path.dirname(snugfit.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_TORCH = os.path.dirname(torch.__file__) + os.sep


@cache
def is_standard(filename: str) -> bool:
    return filename.startswith((_STANDARD, "<frozen")) and not _is_installed(filename)


@cache
def is_library(filename: str) -> bool:
    return _is_installed(filename) or is_standard(filename) or filename.startswith((*_OURS, _TORCH))


def file_of(cls: type) -> str:
    if cls.__module__ in sys.builtin_module_names:
        return "<frozen>"
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or ""


def source_line() -> str | None:
    """The innermost line of the model's own code; failing that, of one of torch's modules."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None and frame.f_code.co_name != "_run_traced":
        filename = frame.f_code.co_filename
        if not _is_plumbing(filename):
            return f"{filename}:{frame.f_lineno}"
        if fallback is None and frame.f_code.co_name == "forward":
            fallback = f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@cache
def _is_plumbing(filename: str) -> bool:
    return filename.startswith((*_OURS, _TORCH)) or is_standard(filename)
