"""Fits a graph into a memory budget by running parts of it in loops."""

from typing import TYPE_CHECKING, Any

import snugfit  # noqa: F401  (on an untested torch, it checks our modules as they are imported)

if TYPE_CHECKING:
    from snugfit_autochunk._emit.codegen import AutoChunkCodeGen

__all__ = ["AutoChunkCodeGen"]


def __getattr__(name: str) -> Any:
    # Loading the plugin should not import torch.
    if name == "AutoChunkCodeGen":
        from snugfit_autochunk._emit.codegen import AutoChunkCodeGen

        return AutoChunkCodeGen
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
