"""This rank's share of the model state: for each chunk its values, gradients and optimizer state."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from snugfit.internal.layouts import dense_strides
from snugfit_elixir_chunk._chunks.chunk import Chunk
from snugfit_elixir_chunk._chunks.pool import Block, BlockSpec, MemoryPool
from snugfit_elixir_chunk._collectives import Group
from snugfit_elixir_chunk._layout import ChunkSpec, Place, Places, WeightSpec
from snugfit_elixir_chunk._runtime.disk import MappedRange, MappedShard
from snugfit_elixir_chunk._runtime.lanes import Fence, Lanes
from snugfit_elixir_chunk._runtime.oversize import HostBlock, OversizeWeight
from snugfit_elixir_chunk._runtime.own_state import on_device, on_host


class Weight:
    bundle: Bundle
    offset: int
    mapped: Mapping[int, MappedRange]
    """By their offsets in it. Only if its chunk may ever be left on the disk."""

    def __init__(self, spec: WeightSpec, given_dtype: torch.dtype) -> None:
        self.spec, self.given_dtype, self.numel = spec, given_dtype, spec.numel
        self.strides = dense_strides(spec.shape)
        self.has_gradient = False
        """Its `.grad` is not None."""
        self.gradient_epoch = 0
        """How often that was cleared or replaced."""
        self.steps = 0
        self.own_state: dict[str, Any] = {}
        """That of an optimizer whose own `step` runs. It is the dict in `optimizer.state`."""
        self.latest_copy: weakref.ref[torch.Tensor] | None = None

    def owned_by(self, rank: int) -> tuple[slice, slice]:
        """What that rank keeps: as a part of the flat weight, and as a part of the rank's shard."""
        size = self.bundle.shard_size
        first = rank * size - self.offset
        start, stop = (min(max(at, 0), self.numel) for at in (first, first + size))
        return slice(start, stop), (slice(start - first, stop - first) if stop > start else slice(0, 0))


class StoredChunk(Chunk):
    """A chunk that is born closed, with its shard at `place`.

    Its tensors only carry the states. Pointing them all at a block would cost more than `view_of` does.
    """

    def __init__(self, bundle: Bundle, number: int, place: Place) -> None:
        spec, lanes = bundle.spec, bundle.lanes
        pool = MemoryPool(lanes.device)
        pool.allocate_private_blocks([BlockSpec(spec.size, spec.kind.dtype)] * (place is Place.WHOLE))
        super().__init__(pool, spec.size, spec.kind.dtype, bundle.group.handle, place is Place.WHOLE)
        self.bundle, self.number, self.place, self.fence = bundle, number, place, Fence()
        self.shard: torch.Tensor
        if place is Place.DISK:
            first = bundle.group.rank * self.shard_size
            members = [(w.offset + at - first, each) for w in bundle.weights for at, each in w.mapped.items()]
            self.shard = MappedShard.of(members, self.shard_size, self.chunk_dtype)
        elif place is Place.HOST and number % 2 == 0 and bundle.kept_shard is not None:
            self.shard = bundle.kept_shard
        elif self._block is None:
            self.shard = lanes.zeros(self.shard_size, self.chunk_dtype, on_host=place is Place.HOST)
        else:
            self.shard = self._group.own(lanes.share(self._block.payload))
        self._shard = self.shard
        if place is Place.HOST and spec.nbytes > bundle.block_bytes:
            self._block, self.rcache_fused = HostBlock(self.shard, lanes.device), True
            self._shard = self._block.payload
        with torch.inference_mode(False):
            self.tensors = {each: self._absent.expand(each.spec.shape).detach() for each in bundle.weights}
        for weight, tensor in self.tensors.items():
            self._add(tensor, weight.offset)
        self._leave()

    def _point_tensors(self) -> None:
        pass

    def view_of(self, weight: Weight) -> torch.Tensor:
        """In the replica, which starts its block."""
        assert self._whole is not None
        view = self._whole.as_strided(weight.spec.shape, weight.strides, weight.offset)
        is_oversize = type(self._block) is HostBlock and self is self.bundle.values
        return OversizeWeight.of(view, self.bundle.block_bytes) if is_oversize else view

    def lend_shard(self, block: Block | None) -> None:
        """Takes part in a gather that only other ranks need. None is the chunk's own block."""
        block = block or self._block
        assert block is not None
        self._gather_into(self._room_in(block))

    def start_sum(self, block: Block | None, keep: bool) -> None:
        """Becomes a replica of zeros. With `keep`, this rank's slice starts from the shard."""
        whole = self._enter(block)
        start = self._group.rank * self.shard_size
        for part in (whole[:start], whole[start + self.shard_size :]) if keep else (whole,):
            part.zero_()
        if keep:
            self._put_shard_in(whole)

    def end_sum(self) -> Block:
        return self._add_up()

    @property
    def squared_norm(self) -> torch.Tensor | None:
        return self._squared_norm

    def forget_norm(self) -> None:
        self._squared_norm = None


class Bundle:
    """The weights of one chunk. Its chunks are numbered `2 * index` (values) and one more (gradients)."""

    def __init__(
        self,
        index: int,
        spec: ChunkSpec,
        weights: Mapping[str, Weight],
        lanes: Lanes,
        group: Group,
        at: Places,
        block_bytes: int,
    ) -> None:
        self.block_bytes = block_bytes
        self.kept_shard: torch.Tensor | None = None
        """On the host, for values that come and go often: pinning is much slower than copying."""
        self.is_kept_current = False
        """Nothing has written into the values since they were those of `kept_shard`."""
        self.index, self.spec, self.lanes, self.group, self.places = index, spec, lanes, group, at
        self.shard_size = spec.size // group.size
        self.weights = [weights[name] for name in spec.offsets]
        for weight in self.weights:
            weight.bundle, weight.offset = self, spec.offsets[weight.spec.name]
        self.values = StoredChunk(self, 2 * index, at.values)
        self.gradients = StoredChunk(self, 2 * index + 1, at.gradients) if spec.kind.has_gradient else None
        self.state, self.state_fence = self._new_state(at.state), Fence()
        self.holds_gradients = False
        """If not, the gradients' shard is stale, and stands for zeros."""
        self.gradient_scale = 1.0
        """The loss scale when the shard was last empty."""
        self.dropped: set[Weight] = set()
        """Weights whose gradients were cleared, but are still in the shard."""

    @property
    def chunks(self) -> list[StoredChunk]:
        return [self.values] if self.gradients is None else [self.values, self.gradients]

    @property
    def fences(self) -> list[Fence]:
        return [self.state_fence, *(chunk.fence for chunk in self.chunks)]

    @property
    def master(self) -> torch.Tensor:
        """The most precise copy of the values."""
        return self.state.get("master", self.values.shard)

    def _new_state(self, place: Place) -> dict[str, torch.Tensor]:
        if not (rows := self.spec.kind.state):
            return {}
        flat = self.lanes.zeros(len(rows) * self.shard_size, self.spec.kind.state_dtype, on_host=not place)
        return dict(zip(rows, flat.split(self.shard_size), strict=True))

    def move(self, to: Places) -> None:
        """None of its chunks may be a replica."""
        self.lanes.finish(*self.fences)
        if to.state != self.places.state:
            old, self.state = self.state, self._new_state(to.state)
            for name, row in old.items():
                self.state[name].copy_(row)
            for weight in self.weights:
                self.place_own_state(weight, to.state)
        self.values = self._moved(self.values, to.values)
        self.gradients = self.gradients and self._moved(self.gradients, to.gradients)
        self.places = to

    def place_own_state(self, weight: Weight, place: Place, earlier: dict[str, Any] | None = None) -> None:
        state, device = weight.own_state, self.lanes.device
        if place is Place.HOST:
            state.update(on_host(state, device, earlier))
        else:
            scalars = [name for name, each in state.items() if getattr(each, "ndim", 1) == 0]
            state.update(on_device(state, device, scalars))

    def _moved(self, chunk: StoredChunk, place: Place) -> StoredChunk:
        if place == chunk.place:
            return chunk
        moved = StoredChunk(self, chunk.number, place)
        if not (moved.shard is self.kept_shard and self.is_kept_current):
            moved.shard.copy_(chunk.shard)
        return moved


def pieces(part: slice, length: int) -> Iterator[slice]:
    return (slice(at, min(at + length, part.stop)) for at in range(part.start, part.stop, length))
