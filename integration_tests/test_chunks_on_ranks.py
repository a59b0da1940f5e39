"""Four tensors in one chunk, through its whole life, on real ranks."""

import pytest
import torch
import torch.distributed as dist

from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit_elixir_chunk import BlockSpec, Chunk, ChunkFullError, MemoryPool, TensorState

SHAPES = [(2, 64), (2, 2, 128), (128,), (4, 32)]


def assert_values(tensors, expected):
    assert [torch.equal(a.cpu(), b.cpu()) for a, b in zip(tensors, expected, strict=True)] == [True] * 4


def live(is_fused, device):
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(device) for shape in SHAPES]
    values, pool = [each.clone() for each in tensors], MemoryPool(device)
    if is_fused:
        pool.allocate_private_blocks([BlockSpec(1024, torch.float)])
    else:
        pool.allocate_public_blocks(block_num=1)
    chunk = Chunk(pool, 1024, torch.float, dist.group.WORLD, rcache_fused=is_fused)
    assert (chunk.chunk_size, chunk.chunk_dtype, chunk.shard_size) == (1024, torch.float, 1024 // world)
    for each in tensors:
        chunk.append_tensor(each)
    with pytest.raises(ChunkFullError):
        chunk.append_tensor(torch.ones(129, device=device))
    assert_values(tensors, values)
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == 1
    assert chunk.tensor_state_cnter[TensorState.HOLD] == 4

    chunk.close_chunk()
    assert chunk.is_replica is False and all(each.isnan().all() for each in tensors)
    assert_values(copies := chunk.get_cpu_copy(), values)
    assert all(each.is_cpu for each in copies)

    block = [] if is_fused else [pool.pop_public_block()]
    chunk.access_chunk(*block)
    assert chunk.is_replica is True and chunk.scatter_check
    assert_values(tensors, values)

    tensors[1].mul_(2)
    values[1].mul_(2)
    chunk.optim_sync_flag = False
    released = chunk.release_chunk()
    assert (released in pool.public_used_blocks) is not is_fused
    assert chunk.is_replica is False and chunk.optim_sync_flag is True
    if not is_fused:
        released.payload.fill_(7)
    chunk.access_chunk(*block)
    assert_values(tensors, values)

    for each in tensors:
        assert not chunk.reduce_check
        for state in (TensorState.COMPUTE, TensorState.HOLD_AFTER_BWD, TensorState.READY_FOR_REDUCE):
            chunk.tensor_trans_state(each, state)
        each.mul_(rank + 1)
    assert chunk.reduce_check and not chunk.scatter_check
    assert chunk.tensor_state_cnter[TensorState.READY_FOR_REDUCE] == 4
    chunk.l2_norm_flag = True
    chunk.reduce_chunk()
    assert chunk.is_replica is False and chunk.tensor_state_cnter[TensorState.HOLD] == 4
    means = [each.cpu() * (world + 1) / 2 for each in values]
    torch.testing.assert_close(chunk.get_cpu_copy(), means)
    mine = torch.cat([*(each.flatten() for each in means), torch.zeros(128)]).chunk(world)[rank]
    assert type(chunk.l2_norm) is float and chunk.l2_norm == pytest.approx(mine.square().sum().item(), 1e-5)

    chunk.access_chunk(*block)
    chunk.tensor_trans_state(tensors[0], TensorState.COMPUTE)
    with pytest.raises(SnugfitError, match="1 COMPUTE"):
        chunk.release_chunk()
    chunk.reduce_chunk()
    assert chunk.tensor_state_cnter[TensorState.HOLD] == 4
    torch.testing.assert_close(chunk.get_cpu_copy(), means)


def live_both_ways(device):
    for is_fused in (False, True):
        live(is_fused, device)
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="multiple"):
            Chunk(MemoryPool(device), 1023, torch.float, None)
    return "done"


@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_chunks_life(world, device):
    assert on_ranks(world, live_both_ways, device) == ["done"] * world
