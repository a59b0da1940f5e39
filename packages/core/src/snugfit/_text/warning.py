"""Warns at the line of the user's own code that led here."""

import os
import sys
import sysconfig
import warnings
from pathlib import PurePath
from types import FrameType

from snugfit._errors import SnugfitWarning

_INSTALLED = {"site-packages", "dist-packages"}


def warn(message: str, *, on_each_rank: bool = True) -> None:
    """A cause that all ranks share is told only by the first rank of each machine."""
    if on_each_rank or os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        warnings.warn(message, SnugfitWarning, stacklevel=_users_level(sys._getframe()))


def _users_level(frame: FrameType | None) -> int:
    """That of the innermost frame outside all libraries, or failing that, outside snugfit."""
    level, outside = 1, 0
    while frame is not None:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package.partition("_")[0] != "snugfit":
            if package != "torch" and not _is_library(file):  # torch may be a source checkout.
                return level
            outside = outside or level
        # `warnings` does not count the frames of the import system.
        frame, level = frame.f_back, level + ("importlib._bootstrap" not in file)
    return outside or 1


def _is_library(file: str) -> bool:
    """Generated code has no file. Nor have the prompt and `python -c`, but they are the user's."""
    if file.startswith("<"):
        return file.startswith(("<frozen", "<eval_with_key"))
    return not _INSTALLED.isdisjoint(PurePath(file).parts) or file.startswith(sysconfig.get_path("stdlib"))
