"""Keeps a model's weights, gradients and optimizer state in chunks, on the device or the host."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import snugfit  # noqa: F401  (on an untested torch, it checks our modules as they are imported)

if TYPE_CHECKING:
    from snugfit_elixir_chunk._checkpoint.api import load_training_state, save_training_state
    from snugfit_elixir_chunk._chunks.chunk import Chunk, ChunkFullError
    from snugfit_elixir_chunk._chunks.pool import BlockSpec, MemoryPool
    from snugfit_elixir_chunk._chunks.states import TensorState

__all__ = [
    "BlockSpec",
    "Chunk",
    "ChunkFullError",
    "MemoryPool",
    "TensorState",
    "load_training_state",
    "save_training_state",
]

_MODULES = {
    "BlockSpec": "_chunks.pool",
    "Chunk": "_chunks.chunk",
    "ChunkFullError": "_chunks.chunk",
    "MemoryPool": "_chunks.pool",
    "TensorState": "_chunks.states",
    "load_training_state": "_checkpoint.api",
    "save_training_state": "_checkpoint.api",
}


def __getattr__(name: str) -> Any:
    # Loading the plugin should not import torch.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
