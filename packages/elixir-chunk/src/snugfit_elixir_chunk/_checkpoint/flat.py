"""Streams flat tensors, of which each rank has any one range, through torch.distributed.checkpoint."""

import io
import mmap
import pickle
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, planner, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from snugfit import SnugfitError
from snugfit_elixir_chunk._checkpoint import torch_private as private
from snugfit_elixir_chunk._checkpoint.folder import METADATA
from snugfit_elixir_chunk._checkpoint.manifest import damaged
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.stores import pieces

# A save holds one piece on the host, and a load two. Smaller ones make more metadata, which every rank holds.
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class FlatPart:
    """This rank's range of a flat tensor."""

    values: torch.Tensor
    start: int
    total: int


def write(folder: Path, parts: Mapping[str, FlatPart], ranks: Ranks) -> None:
    """A collective, which fails on all ranks or none."""
    # With one thread and no copying ahead, each piece is written before the next is asked for.
    writer = _Writer(folder, thread_count=1, per_thread_copy_ahead=0)
    with _plainly():
        state_dict_saver.save(
            {},
            storage_writer=writer,
            planner=_Saving(parts),
            process_group=ranks.control,
            no_dist=ranks.size == 1,
        )


class FlatReading:
    """This rank's reads, which are planned and checked before any is made."""

    def __init__(self, folder: Path, files: Collection[str], parts: Mapping[str, FlatPart]) -> None:
        metadata = read_metadata(folder, files)
        items = [item for key, part in parts.items() for item in _reads(key, part, metadata)]
        self._reader, self._planner = _Reader(folder, metadata), _Loading(parts, items)

    def run(self) -> None:
        with _plainly():
            state_dict_loader.load({}, storage_reader=self._reader, planner=self._planner, no_dist=True)


def read_metadata(folder: Path, files: Collection[str]) -> Metadata:
    with (folder / METADATA).open("rb") as stream:
        metadata: Metadata = _Unpickler(stream).load()
    if strangers := private.data_files(metadata).difference(files):
        raise damaged(f"{METADATA} refers to {min(strangers)}, which the manifest does not list")
    return metadata


def _reads(key: str, part: FlatPart, metadata: Metadata) -> list[planner.ReadItem]:
    if part.total == 0:
        return []
    stored, own = metadata.state_dict_metadata.get(key), part.values.dtype
    if not isinstance(stored, TensorStorageMetadata) or stored.size != (part.total,):
        raise damaged(f"{METADATA} has no {key!r} of {part.total} elements")
    dtype = stored.properties.dtype
    if dtype != own and not (dtype.is_floating_point and own.is_floating_point):
        raise SnugfitError(f"It is of another model: {key!r} is {dtype} there, and {own} here.")
    wanted = [_chunk(part.start, len(part.values))] if len(part.values) else []
    items = create_read_items_for_chunk_list(key, stored, wanted)
    if sum(item.lengths[0] for item in items) != len(part.values):
        raise damaged(f"{METADATA} lacks a part of {key!r}")
    return items


def _chunk(start: int, length: int) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([start]), torch.Size([length]))


@contextmanager
def _plainly() -> Iterator[None]:
    """Raises the cause itself: torch wraps it in a BaseException, which `except Exception` misses."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in private.METADATA_GLOBALS.get(module, ()):
            raise damaged(f"{METADATA} names {module}.{name}, which is no part of a checkpoint")
        return super().find_class(module, name)


class _Writer(filesystem.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would record the folder's path."""

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        """When a write fails, `torch.save` still tries to end its archive, and raises about that instead."""
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class _Reader(filesystem.FileSystemReader):
    def __init__(self, folder: Path, metadata: Metadata) -> None:
        super().__init__(folder)
        self._checked = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._checked


class _Saving(planner.SavePlanner):
    def __init__(self, parts: Mapping[str, FlatPart]) -> None:
        self._parts, self._staging = parts, mmap.mmap(-1, _PIECE_BYTES)

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> planner.SavePlan:
        items = []
        for key, part in self._parts.items():
            properties, size = TensorProperties(part.values.dtype), torch.Size([part.total])
            owned = slice(part.start, part.start + len(part.values))
            for piece in pieces(owned, _PIECE_BYTES // part.values.dtype.itemsize):
                chunk = _chunk(piece.start, piece.stop - piece.start)
                data = planner.TensorWriteData(chunk, properties, size)
                index = MetadataIndex(key, chunk.offsets)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return planner.SavePlan(items)

    def create_global_plan(
        self, all_plans: list[planner.SavePlan]
    ) -> tuple[list[planner.SavePlan], Metadata]:
        return create_default_global_save_plan(all_plans)

    def finish_plan(self, new_plan: planner.SavePlan) -> planner.SavePlan:
        return new_plan

    def resolve_data(self, write_item: planner.WriteItem) -> torch.Tensor:
        """The writer keeps every piece until its file is closed, so all of them share one buffer.

        Each has a storage of just its own length, or the writer would clone it.
        """
        assert write_item.tensor_data is not None
        part, chunk = self._parts[write_item.index.fqn], write_item.tensor_data.chunk
        piece = part.values.narrow(0, chunk.offsets[0] - part.start, chunk.sizes[0])
        return torch.frombuffer(self._staging, dtype=piece.dtype, count=len(piece)).copy_(piece)


class _Loading(planner.LoadPlanner):
    def __init__(self, parts: Mapping[str, FlatPart], items: list[planner.ReadItem]) -> None:
        self._parts, self._items = parts, items

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> planner.LoadPlan:
        return planner.LoadPlan(self._items)

    def create_global_plan(self, global_plan: list[planner.LoadPlan]) -> list[planner.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: planner.LoadPlan) -> planner.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: planner.ReadItem, value: io.BytesIO) -> None:
        raise AssertionError("only tensors are planned")

    def resolve_tensor(self, read_item: planner.ReadItem) -> torch.Tensor:
        values = self._parts[read_item.dest_index.fqn].values
        return values.narrow(0, read_item.dest_offsets[0], read_item.lengths[0])

    def commit_tensor(self, read_item: planner.ReadItem, tensor: torch.Tensor) -> None:
        pass
