"""Keeps a model's weights, gradients and optimizer state in chunks, on the device or the host."""

from typing import TYPE_CHECKING

from snugfit.internal.plugins import lazy_exports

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


__getattr__ = lazy_exports(
    "snugfit_elixir_chunk",
    {
        "_checkpoint.api": "load_training_state save_training_state",
        "_chunks.chunk": "Chunk ChunkFullError",
        "_chunks.pool": "BlockSpec MemoryPool",
        "_chunks.states": "TensorState",
    },
)
