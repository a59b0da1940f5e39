"""A flat buffer of tensors, of which each rank keeps one slice."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

from snugfit import SnugfitError
from snugfit_elixir_chunk._chunks.pool import Block, BlockSpec, MemoryPool
from snugfit_elixir_chunk._chunks.states import MOVES, TensorState
from snugfit_elixir_chunk._collectives import Group, squared_norm


class ChunkFullError(SnugfitError):
    """The tensor does not fit in what is left of the chunk."""

    __module__ = "snugfit_elixir_chunk"


@dataclass(slots=True)
class _Member:
    tensor: torch.Tensor
    offset: int
    state: TensorState = TensorState.HOLD

    def inside(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.offset : self.offset + self.tensor.numel()].view(self.tensor.shape)


class Chunk:
    """Append tensors, close it, then access and release it in turn.

    `access_chunk`, `reduce_chunk` and `get_cpu_copy` are collectives. While the chunk is no replica its
    tensors keep their shapes, and read as NaN (as 0, for a dtype with no NaN).
    """

    def __init__(
        self,
        pool: MemoryPool,
        chunk_size: int,
        chunk_dtype: torch.dtype,
        process_group: dist.ProcessGroup | None,
        rcache_fused: bool = False,
    ) -> None:
        spec, self._group = BlockSpec(chunk_size, chunk_dtype), Group(process_group)
        if chunk_size % self._group.size:
            raise ValueError(f"chunk_size {chunk_size} must be a multiple of the {self._group.size} ranks.")
        self.chunk_size, self.chunk_dtype = chunk_size, chunk_dtype
        self.shard_size = chunk_size // self._group.size
        self.rcache_fused = rcache_fused
        self.is_replica, self.optim_sync_flag, self.l2_norm_flag = True, True, False
        self.tensor_state_cnter = dict.fromkeys(TensorState, 0)
        self._device, self._used = pool.device, 0
        self._members: dict[int, _Member] = {}
        self._block = pool._take_private_block(spec) if rcache_fused else None
        self._whole = self._block.payload if self._block else None
        self._shard: torch.Tensor | None = None
        self._squared_norm: torch.Tensor | None = None
        fill = math.nan if chunk_dtype.is_floating_point else 0
        self._absent = torch.full((), fill, dtype=chunk_dtype, device=self._device)

    @property
    def l2_norm(self) -> float | None:
        """The squared norm of this rank's slice after `reduce_chunk`, if `l2_norm_flag` was set."""
        return None if self._squared_norm is None else self._squared_norm.item()

    @property
    def scatter_check(self) -> bool:
        """Whether it may be released: it is a replica, and no tensor is in use or holds a gradient."""
        idle = self.tensor_state_cnter[TensorState.HOLD] + self.tensor_state_cnter[TensorState.FREE]
        return self.is_replica and self._shard is not None and idle == len(self._members)

    @property
    def reduce_check(self) -> bool:
        return self.tensor_state_cnter[TensorState.READY_FOR_REDUCE] == len(self._members)

    def append_tensor(self, tensor: torch.Tensor) -> None:
        if self._shard is not None:
            raise SnugfitError("The chunk is closed, and takes no more tensors.")
        if id(tensor) in self._members:
            raise SnugfitError("The tensor is in this chunk already.")
        if tensor.dtype != self.chunk_dtype:
            raise TypeError(f"The chunk holds {self.chunk_dtype}, but the tensor is {tensor.dtype}.")
        if tensor.numel() > self.chunk_size - self._used:
            raise ChunkFullError(
                f"The tensor has {tensor.numel():,} elements, but only {self.chunk_size - self._used:,} of "
                f"the chunk's {self.chunk_size:,} are left. Close it, and start another."
            )
        tensor.data = _Member(tensor, self._used).inside(self._filling()).copy_(tensor.detach())
        self._add(tensor, self._used)

    def close_chunk(self) -> None:
        if self._shard is not None:
            raise SnugfitError("The chunk is closed already.")
        own = self._group.own(self._filling())
        self._shard = own if self.rcache_fused else own.clone()
        self._leave()

    def get_cpu_copy(self) -> list[torch.Tensor]:
        whole = self._whole
        if whole is None or not self.is_replica:
            whole = torch.zeros(self.chunk_size, dtype=self.chunk_dtype, device=self._device)
            if self._shard is not None:
                self._gather_into(whole)
        return [member.inside(whole).to("cpu", copy=True) for member in self._members.values()]

    def access_chunk(self, block: Block | None = None) -> None:
        self._require(is_replica=False)
        self._gather_into(self._enter(block))

    def release_chunk(self) -> Block:
        """Returns the block, which its pool still counts as used."""
        self._require(is_replica=True)
        if not self.scatter_check:
            counts = ", ".join(f"{n} {state.name}" for state, n in self.tensor_state_cnter.items() if n)
            raise SnugfitError(f"The chunk cannot be released while its tensors are in use: {counts}.")
        if not self.optim_sync_flag:
            self._keep_own_slice()
        return self._leave_block()

    def reduce_chunk(self) -> Block:
        """The shard becomes its slice of the replicas' mean. Returns the block, as `release_chunk` does."""
        self._require(is_replica=True)
        assert self._whole is not None
        if not self.chunk_dtype.is_floating_point:
            raise TypeError(f"A chunk of {self.chunk_dtype} has no mean.")
        if self._group.size > 1:
            self._whole.div_(self._group.size)  # First, as the sum could overflow.
        return self._add_up()

    def tensor_trans_state(self, tensor: torch.Tensor, state: TensorState) -> None:
        if (member := self._members.get(id(tensor))) is None:
            raise SnugfitError("The tensor is not in this chunk.")
        if state is member.state:
            return
        if state not in MOVES[member.state]:
            allowed = " or ".join(each.name for each in MOVES[member.state])
            raise SnugfitError(f"A tensor in {member.state.name} can move to {allowed}, not to {state}.")
        self.tensor_state_cnter[member.state] -= 1
        self.tensor_state_cnter[state] += 1
        member.state = state

    def _filling(self) -> torch.Tensor:
        if self._whole is None:
            self._whole = torch.zeros(self.chunk_size, dtype=self.chunk_dtype, device=self._device)
        return self._whole

    def _add(self, tensor: torch.Tensor, offset: int) -> None:
        self._members[id(tensor)], self._used = _Member(tensor, offset), offset + tensor.numel()
        self.tensor_state_cnter[TensorState.HOLD] += 1

    def _require(self, is_replica: bool) -> None:
        if self._shard is None:
            raise SnugfitError("The chunk is still open. Call close_chunk first.")
        if self.is_replica != is_replica:
            problem, remedy = ("no replica", "access") if is_replica else ("a replica already", "release")
            raise SnugfitError(f"The chunk is {problem}. Call {remedy}_chunk first.")

    def _room_in(self, block: Block) -> torch.Tensor:
        """A block of uint8 is raw memory, for chunks of any dtype."""
        payload, size = block.payload, self.chunk_size * self.chunk_dtype.itemsize
        is_suitable = payload.dtype in (self.chunk_dtype, torch.uint8) and payload.device == self._device
        if not is_suitable or payload.nbytes < size:
            raise SnugfitError(
                f"The chunk needs {self.chunk_size:,} elements of {self.chunk_dtype} on {self._device}, "
                f"but the block has {payload.numel():,} of {payload.dtype} on {payload.device}."
            )
        return payload.view(torch.uint8)[:size].view(self.chunk_dtype)

    def _enter(self, block: Block | None) -> torch.Tensor:
        if self.rcache_fused and block is not None:
            raise SnugfitError("A fused chunk has a block of its own. Call access_chunk with no argument.")
        if (block := block or self._block) is None:
            raise SnugfitError("The chunk needs a block. Pass one from pop_public_block.")
        if block._is_occupied:
            raise SnugfitError("Another chunk is in that block. Release it first.")
        whole = block.payload if self.rcache_fused else self._room_in(block)
        self._block, self._whole, self.is_replica, block._is_occupied = block, whole, True, True
        self._point_tensors()
        return whole

    def _gather_into(self, whole: torch.Tensor) -> None:
        self._put_shard_in(whole)
        self._group.gather(whole)

    def _put_shard_in(self, whole: torch.Tensor) -> None:
        assert self._shard is not None
        if (own := self._group.own(whole)).data_ptr() != self._shard.data_ptr():
            own.copy_(self._shard, non_blocking=True)

    def _keep_own_slice(self) -> None:
        assert self._shard is not None and self._whole is not None
        if not self.rcache_fused:
            self._shard.copy_(self._group.own(self._whole), non_blocking=True)
        self.optim_sync_flag = True

    def _add_up(self) -> Block:
        assert self._whole is not None
        self._group.add_up(self._whole)
        self._squared_norm = squared_norm(self._group.own(self._whole)) if self.l2_norm_flag else None
        self._keep_own_slice()
        for member in self._members.values():
            member.state = TensorState.HOLD
        self.tensor_state_cnter.update(
            {**dict.fromkeys(TensorState, 0), TensorState.HOLD: len(self._members)}
        )
        return self._leave_block()

    def _leave_block(self) -> Block:
        block = self._block
        assert block is not None
        block._is_occupied = False
        self._leave()
        return block

    def _leave(self) -> None:
        self.is_replica, self._whole = False, None
        self._block = self._block if self.rcache_fused else None
        self._point_tensors()

    def _point_tensors(self) -> None:
        for member in self._members.values():
            member.tensor.data = (
                self._absent.expand(member.tensor.shape)
                if self._whole is None
                else member.inside(self._whole)
            )
