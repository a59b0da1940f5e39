"""Fits a graph into a memory budget by running parts of it in loops."""

from typing import TYPE_CHECKING

from snugfit.internal.plugins import lazy_exports

if TYPE_CHECKING:
    from snugfit_autochunk._emit.codegen import AutoChunkCodeGen

__all__ = ["AutoChunkCodeGen"]


__getattr__ = lazy_exports("snugfit_autochunk", {"_emit.codegen": "AutoChunkCodeGen"})
