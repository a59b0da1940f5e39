import itertools

import pytest
import torch

from snugfit import SnugfitError
from snugfit_elixir_chunk import BlockSpec, Chunk, ChunkFullError, MemoryPool, TensorState

ROUTES = {
    "HOLD": [],
    "FREE": ["FREE"],
    "COMPUTE": ["COMPUTE"],
    "HOLD_AFTER_BWD": ["COMPUTE", "HOLD_AFTER_BWD"],
    "READY_FOR_REDUCE": ["COMPUTE", "HOLD_AFTER_BWD", "READY_FOR_REDUCE"],
}
ALLOWED = {
    "FREE": {"HOLD", "COMPUTE"},
    "HOLD": {"FREE", "COMPUTE"},
    "COMPUTE": {"HOLD", "HOLD_AFTER_BWD"},
    "HOLD_AFTER_BWD": {"COMPUTE", "READY_FOR_REDUCE"},
    "READY_FOR_REDUCE": {"HOLD"},
}


@pytest.fixture
def pool():
    pool = MemoryPool("cpu")
    pool.allocate_public_blocks(2)
    return pool


def closed(pool, *tensors):
    chunk = Chunk(pool, 1024, torch.float, None)
    for each in tensors:
        chunk.append_tensor(each)
    chunk.close_chunk()
    return chunk


@pytest.mark.parametrize(("start", "end"), list(itertools.product(ROUTES, repeat=2)))
def test_only_the_listed_moves_are_allowed(pool, start, end):
    chunk = closed(pool, tensor := torch.ones(3))
    for state in ROUTES[start]:
        chunk.tensor_trans_state(tensor, TensorState[state])
    if end == start or end in ALLOWED[start]:
        chunk.tensor_trans_state(tensor, TensorState[end])
    else:
        with pytest.raises(SnugfitError, match=start):
            chunk.tensor_trans_state(tensor, TensorState[end])
        end = start
    assert chunk.tensor_state_cnter == {state: int(state.name == end) for state in TensorState}


def test_a_parameter_of_any_layout_keeps_its_values_and_learns(pool):
    weight = torch.nn.Parameter(torch.randn(5, 7).T)
    values, chunk = weight.detach().clone(), closed(pool, weight, torch.empty(0), torch.tensor(3.0))
    assert weight.shape == (7, 5)
    chunk.access_chunk(pool.pop_public_block())
    weight.square().sum().backward()
    assert torch.equal(weight.grad, 2 * values) and chunk.get_cpu_copy()[2] == 3


def test_a_change_is_dropped_unless_the_flag_asks_for_it(pool):
    chunk, block = closed(pool, tensor := torch.ones(3)), pool.pop_public_block()
    chunk.access_chunk(block)
    tensor.add_(1)
    chunk.release_chunk()
    assert chunk.get_cpu_copy()[0].tolist() == [1, 1, 1]


def test_a_refused_tensor_is_left_as_it_was(pool):
    chunk, tensor = Chunk(pool, 8, torch.float, None), torch.ones(9)
    with pytest.raises(ChunkFullError, match="only 8"):
        chunk.append_tensor(tensor)
    with pytest.raises(TypeError, match="float16"):
        chunk.append_tensor(torch.ones(2).half())
    chunk.append_tensor(full := torch.ones(8))
    with pytest.raises(SnugfitError, match="already"):
        chunk.append_tensor(full)
    assert tensor.tolist() == [1] * 9 and chunk.tensor_state_cnter[TensorState.HOLD] == 1


def test_misuse_is_named(pool):
    one, other, block = closed(pool, torch.ones(3)), closed(pool), pool.pop_public_block()
    pool.allocate_private_blocks([BlockSpec(8, torch.float)])
    fused = Chunk(pool, 8, torch.float, None, rcache_fused=True)
    small = MemoryPool("cpu")
    small.allocate_public_blocks(1, BlockSpec(1023, torch.float))
    for message, action in [
        ("still open", fused.access_chunk),
        ("no argument", lambda: (fused.close_chunk(), fused.access_chunk(block))),
        ("allocate_private_blocks", lambda: Chunk(pool, 8, torch.float, None, rcache_fused=True)),
        ("closed", lambda: one.append_tensor(torch.ones(1))),
        ("no replica", one.release_chunk),
        ("no replica", one.reduce_chunk),
        ("needs a block", one.access_chunk),
        ("1,023", lambda: one.access_chunk(small.pop_public_block())),
        ("no free public block", small.pop_public_block),
        ("Another chunk", lambda: (one.access_chunk(block), other.access_chunk(block))),
        ("a replica already", lambda: one.access_chunk(block)),
        ("a chunk is in it", lambda: pool.free_public_block(block)),
        ("not in this chunk", lambda: one.tensor_trans_state(torch.ones(3), TensorState.FREE)),
    ]:
        with pytest.raises(SnugfitError, match=message):
            action()
    pool.free_public_block(one.release_chunk())
    assert not pool.public_used_blocks
    with pytest.raises(SnugfitError, match="free already"):
        pool.free_public_block(block)
    with pytest.raises(ValueError, match="positive"):
        BlockSpec(0, torch.float)
