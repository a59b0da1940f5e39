"""A streamed master travels as the 16 bits that its bfloat16 value lacks."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from offload_models import engine_of, net, offloaded, tokens
from snugfit_elixir_chunk import load_training_state, save_training_state
from snugfit_elixir_chunk._layout import Place, Places
from snugfit_elixir_chunk._runtime import halves, updates
from spoiled_blocks import send_to_host

STREAMED = Places(Place.WHOLE, Place.HOST, Place.HOST)


def test_every_remainder_comes_back_but_for_a_tie_that_was_rounded_down(device):
    values = torch.tensor([0.0, -0.0, 1e-40, 1.0, 1.0078125, -1.0, -1.0078125, 1.9921875, 3.38e38]).bfloat16()
    bits = (values.float().view(torch.int32)[:, None] + torch.arange(1 << 16, dtype=torch.int32)).flatten()
    master = torch.cat([bits.view(torch.float32), torch.tensor([torch.inf, -torch.inf, torch.nan])]).to(
        device
    )
    work, rounded = master.clone(), master.bfloat16()
    halves.split(work, rounded, remainder := torch.empty_like(master, dtype=torch.int16))
    halves.join(work, rounded, remainder)
    lost = (master.view(torch.int32) - work.view(torch.int32))[: len(bits)].cpu()
    assert torch.equal(lost, ((bits & 0x1FFFF) == 0x8000).int())
    assert_close(work[len(bits) :], master[len(bits) :], equal_nan=True, rtol=0, atol=0)
    assert_close(work.bfloat16(), rounded, equal_nan=True, rtol=0, atol=0)


def streamed(device="cpu"):
    model, optimizer = offloaded(net(layers=2), device=device, dtype=torch.bfloat16, device_budget="64MiB")
    send_to_host(engine_of(model), 4, STREAMED)
    return model, optimizer


def test_masters_are_whole_for_whatever_comes_between_steps(device, tmp_path):
    (model, optimizer), masters = streamed(device), net(layers=2).to(device)
    reference, engine = torch.optim.AdamW(masters.parameters()), engine_of(model)

    def steps(count=2, **call):
        for _ in range(count):
            model(tokens(device=device), **call).backward()
            for ours, theirs in zip(model.parameters(), masters.parameters(), strict=True):
                theirs.grad = None if ours.grad is None else ours.grad.float()
            optimizer.step(), reference.step(), optimizer.zero_grad()

    def write(each):
        each.embed.weight.data[3].zero_()
        each.blocks[0].up.weight.data.mul_(0.5)

    with patch.object(updates, "join", wraps=halves.join) as joins:
        steps()
        steps(skip=(1,))
        steps()
        assert joins.call_count
    write(model), write(masters)
    steps()
    save_training_state(tmp_path / "run", model, optimizer)
    saved = copy.deepcopy((masters.state_dict(), reference.state_dict()))
    steps()
    load_training_state(tmp_path / "run", model, optimizer)
    masters.load_state_dict(saved[0]), reference.load_state_dict(saved[1])
    steps()
    with patch.object(engine._updates.balance, "is_by_cpu", lambda bundle: True):
        steps(1)
    steps()
    send_to_host(engine, 4)
    steps(1)
    assert_close(model.state_dict(), masters.state_dict(), atol=2e-7, rtol=2e-6, check_device=False)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_two_bytes_fewer_travel_each_way_unless_results_must_be_deterministic(is_deterministic):
    model, optimizer = streamed()
    engine, moved = engine_of(model), []

    def put_back(self, lane, rows, staged, fence, original=updates.Updates._put_back):
        moved.append(sum(each.itemsize for name, each in staged.items() if name != "gradients"))
        original(self, lane, rows, staged, fence)

    model(tokens()).backward()
    with (
        patch.object(updates.Updates, "_put_back", put_back),
        patch.object(torch, "are_deterministic_algorithms_enabled", lambda: is_deterministic),
    ):
        optimizer.step()
        engine.lanes.finish(*(fence for each in engine.bundles for fence in each.fences))
    assert set(moved) == {12 if is_deterministic else 10}
