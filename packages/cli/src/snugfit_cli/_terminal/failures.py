"""Turns an exception in the user's code into a short message that says where it was raised."""

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit import SnugfitError

_MOST_CHARACTERS = 400
_NO_CUDA = ("Found no NVIDIA driver", "not compiled with CUDA", "No CUDA GPUs are available")


class OutOfMemory(SnugfitError):
    """The device really ran out."""


@contextmanager
def blamed_on(doing: str, advice: str = "") -> Iterator[None]:
    """For a block that runs code that is not ours. `doing` completes the sentence "... failed"."""
    try:
        yield
    except SnugfitError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"{doing} ran out of memory. Try smaller sizes.") from error
        if any(sign in str(error) for sign in _NO_CUDA):
            advice = "There is no GPU here. Leave out .cuda() and the like: --device says where it goes."
        raise SnugfitError(f"{doing} failed with {describe(error)}" + f"\n{advice}" * bool(advice)) from error


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator's error has no class of its own, and cuBLAS and Triton word theirs as they like.
    signs = ("DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED")
    is_runtime = isinstance(error, RuntimeError)
    return isinstance(error, MemoryError) or (is_runtime and any(sign in str(error) for sign in signs))


def describe(error: BaseException, through: BaseException | None = None) -> str:
    """The error's class and first line, then the line of the user's code that it, or `through`, passed."""
    cause = error.msg if isinstance(error, SyntaxError) else str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {cause[:_MOST_CHARACTERS]}{_place(through or error)}"


def short_path(path: str) -> str:
    """From the package's folder if it is installed, and from the working directory if it lies there."""
    for folder in ("site-packages", "dist-packages"):
        path = path.rpartition(folder + os.sep)[2]
    return path.removeprefix(os.getcwd() + os.sep)


def _place(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"\n  {short_path(error.filename)}:{error.lineno}: {(error.text or '').strip()}"
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_plumbing(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
    ]
    own = [each for each in frames if not _is_installed(each[0])]
    if not frames:
        return ""
    path, line = (own or frames)[-1]
    return f"\n  {short_path(path)}:{line}: {traceback.FrameSummary(path, line, '').line}"


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _is_plumbing(module: str, path: str) -> bool:
    package = module.partition(".")[0]
    is_standard = path.startswith(("<", sysconfig.get_path("stdlib"))) and not _is_installed(path)
    return is_standard or package in ("torch", "snugfit", "typer", "pluggy") or package.startswith("snugfit_")
