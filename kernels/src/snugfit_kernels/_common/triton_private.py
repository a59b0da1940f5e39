"""Everything that rests on how Triton loads and launches a kernel."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from snugfit_kernels._common.sizes import Sizes

_LOADING = threading.RLock()


def current_card() -> int:
    return torch._C._cuda_getDevice()


def bare_launch(compiled: Any, grid: Sizes, card: int, last: Sequence[object]) -> Callable[..., None]:
    """Of a kernel that Triton has run on the current card, with addresses for its tensors.

    Inductor launches so too. Triton's own wrapper, with its hooks, takes longer than the launch.
    """
    run, stream = compiled.run, torch._C._cuda_getCurrentRawStream
    settings = compiled.packed_metadata, None, None, None
    # The function's handle is good only while `compiled` lives.
    return lambda *operands: run(*grid, stream(card), compiled.function, *settings, *operands, *last)


@functools.cache
def separate_launchers() -> None:
    """Lets threads build Triton's launchers side by side.

    Triton 3.6 gives all those C modules one name. Python loads a known one into whichever module has that
    name, so a thread could take another kernel's launcher from the module that it had just loaded.
    """
    build: Any = importlib.import_module("triton.runtime.build")
    load = getattr(build, "_load_module_from_path", None)

    def into_its_own_module(name: str, path: str) -> Any:
        with _LOADING:
            if name == "__triton_launcher":
                sys.modules.pop(name, None)
            return load and load(name, path)

    build._load_module_from_path = into_its_own_module
