"""The safety net: a fault in snugfit's own preparations must not stop a model that runs without it."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from snugfit._errors import SnugfitError
from snugfit._python.interrupts import ThreadState, must_propagate

T = TypeVar("T")
CAUGHT: tuple[type[Exception], ...] = (Exception,)
_MEANT = (SnugfitError, torch.OutOfMemoryError)


class Net:
    def __init__(self, warn: Callable[[str, str], None]) -> None:
        """`warn` is given a fault and its place."""
        self._warn = warn

    def attempt(self, prepare: Callable[[], T]) -> T | None:
        """None if it failed. `prepare` must run none of the model for real."""
        before = ThreadState()
        try:
            return prepare()
        except CAUGHT as error:
            if isinstance(error, _MEANT) or must_propagate(error, before.handled):
                raise
            before.restore(error)
            self._report(error)
        return None

    def _report(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
        self._warn(f"{type(error).__name__}: {error}".partition("\n")[0][:300], place)
