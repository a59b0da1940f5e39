"""Which weights share a chunk, and where each chunk's values, gradients and optimizer state live."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from snugfit.internal.memory import StepMemory

# In elements. cuBLAS takes its fastest kernels for operands that are aligned to 128 bytes or more.
_ALIGNMENT = 64
# For the counters in an optimizer's own state, and the rounding of its small tensors.
_OWN_STATE_SLACK = 2048
STAGING_SLOTS = 3
"""One piece of state travels up while one is updated and one travels down."""


class Place(IntEnum):
    DISK = -1
    """The values are mapped from the files that they were loaded from."""
    HOST = 0
    DEVICE = 1
    """This rank's shard is on the device."""
    WHOLE = 2
    """The chunk is fused: all of it has a block of its own."""


@dataclass(frozen=True)
class Kind:
    """What the weights of one chunk have in common."""

    dtype: torch.dtype
    has_gradient: bool
    state: tuple[str, ...] | None
    """The rows of optimizer state, "master" first if there is one. None if no optimizer updates it."""
    is_in_file: bool = False
    """They are frozen, and can stay in the files that they were loaded from."""

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype is torch.float64 else torch.float32

    @property
    def state_bytes(self) -> int:
        """For each element."""
        return len(self.state) * self.state_dtype.itemsize if self.state else 0

    @property
    def has_master(self) -> bool:
        return "master" in (self.state or ())

    @property
    def has_remainder(self) -> bool:
        """Its values are the upper half of its master, so only the lower half needs to travel."""
        return self.has_master and self.dtype is torch.bfloat16


@dataclass(frozen=True)
class WeightSpec:
    name: str
    shape: tuple[int, ...]
    kind: Kind
    group: int | None
    """Its parameter group in the optimizer."""
    own_step: StepMemory | None = None
    """Where the optimizer's own `step` updates it. That state is whole on each rank, and in no row."""

    @property
    def own_step_bytes(self) -> int:
        """On the device while that runs: its values, its gradient twice, the state and the temporaries."""
        if (step := self.own_step) is None:
            return 0
        return 3 * self.numel * self.kind.state_dtype.itemsize + step.state_bytes + step.temporary_bytes

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()


@dataclass(frozen=True)
class ChunkSpec:
    kind: Kind
    offsets: dict[str, int]
    """By the weights' names, rising."""
    size: int
    own_state_bytes: int = 0
    longest: int = 0
    """The longest dimension of any of its weights."""

    @property
    def nbytes(self) -> int:
        return self.size * self.kind.dtype.itemsize


@dataclass(frozen=True)
class Packing:
    block_bytes: int
    """A larger chunk holds one weight, and is always fused: on the device, or where it lies on the host."""
    chunks: tuple[ChunkSpec, ...]
    """In the order of their first use."""
    piece: int
    """How many elements are updated at a time."""


@dataclass(frozen=True)
class Places:
    values: Place
    gradients: Place
    state: Place
    is_updated_by_cpu: bool = False


@dataclass(frozen=True)
class ChunkLayout:
    packing: Packing
    places: tuple[Places, ...]
    blocks: int
    """Of the cache."""

    @property
    def oversize_bytes(self) -> int:
        """Of the weights on the host that fit no block."""
        pairs = zip(self.packing.chunks, self.places, strict=True)
        away = (chunk.nbytes for chunk, at in pairs if at.values is Place.HOST)
        return sum(size for size in away if size > self.packing.block_bytes)


def padded_bytes(weight: WeightSpec, world: int) -> int:
    """Of a chunk that holds nothing else."""
    return _rounded_up(max(weight.numel, 1), _ALIGNMENT * world) * weight.kind.dtype.itemsize


def pack(weights: Sequence[WeightSpec], block_bytes: int, world: int) -> tuple[ChunkSpec, ...]:
    """`weights` are in the order of their first use. Each kind fills one chunk at a time."""
    chunks: list[list[WeightSpec]] = []
    filling: dict[Kind, tuple[list[WeightSpec], int]] = {}
    for weight in weights:
        if padded_bytes(weight, world) > block_bytes:
            chunks.append([weight])
            continue
        members, used = filling.get(weight.kind, ([], 0))
        length = _rounded_up(weight.numel, _ALIGNMENT)
        is_full = _rounded_up(used + length, _ALIGNMENT * world) * weight.kind.dtype.itemsize > block_bytes
        if is_full or not members:
            members, used = [], 0
            chunks.append(members)
        members.append(weight)
        filling[weight.kind] = members, used + length
    return tuple(_chunk_of(members, world) for members in chunks)


def _chunk_of(members: Sequence[WeightSpec], world: int) -> ChunkSpec:
    offsets, used = {}, 0
    # Neighbours in one parameter group are updated by one kernel.
    for weight in sorted(members, key=lambda each: each.group or 0):
        offsets[weight.name], used = used, used + _rounded_up(weight.numel, _ALIGNMENT)
    own = sum(each.own_step.state_bytes + _OWN_STATE_SLACK for each in members if each.own_step)
    longest = max((size for each in members for size in each.shape), default=1)
    return ChunkSpec(members[0].kind, offsets, _rounded_up(max(used, 1), _ALIGNMENT * world), own, longest)


def slot_bytes(packing: Packing) -> int:
    """Of a buffer for one piece of any chunk's values, gradients and state."""
    kinds = {chunk.kind for chunk in packing.chunks if chunk.kind.state is not None}
    return packing.piece * max((kind.state_bytes + 2 * kind.dtype.itemsize for kind in kinds), default=0)


def piece_for(block_bytes: int, world: int) -> int:
    """Three staging slots then take about a block and a half. Past 8 Mi elements, launches cost nothing."""
    return min(_rounded_up(max(block_bytes // (32 * world), 4096), _ALIGNMENT), 1 << 23)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
