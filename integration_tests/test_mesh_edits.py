"""What a training loop does to a sharded model between its steps, against the same loop on one device."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import snugfit
from mesh_runs import state_of
from real_ranks import on_ranks


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 5)).double()


def trained(edit, data_parallel, is_sharded=True):
    """`edit` comes after the third step, when the ranks expect the next to go the same way."""
    model, generator = layers(), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    if is_sharded:
        model = snugfit.fit(model, optimizer=optimizer, mesh=2, device="cpu", data_parallel=data_parallel)
    for step in range(5):
        batches = torch.randn(1 + data_parallel, 9, 7, generator=generator).double()
        own = batches[dist.get_rank() * data_parallel][None] if is_sharded else batches
        torch.stack([model(each).sin().mean() for each in own]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            edit(model)
    return state_of(model)


EDITS = {
    "freezing a layer": lambda model: model[0].requires_grad_(False),
    "loading whole tensors": lambda model: model.load_state_dict(layers().float().state_dict()),
    "converting and back": lambda model: model.float().double(),
    "a move to where it is": lambda model: model.cpu(),
    "writing into .data": lambda model: model[0].weight.data.clamp_(-0.1, 0.1),
}


def compare_edits(data_parallel):
    for name, edit in EDITS.items():
        found, expected = (trained(edit, data_parallel, is_sharded) for is_sharded in (True, False))
        assert_close(found, expected, atol=1e-6, rtol=0, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("data_parallel", [True, False])
def test_training_goes_on_as_on_one_device(data_parallel):
    on_ranks(2, compare_edits, data_parallel)


MISTAKES = {
    r"Write into it with \.data\.copy_": lambda model: setattr(model[0].weight, "data", model[0].weight / 2),
    "'4.weight' is new since": lambda model: model.append(nn.Linear(5, 5).double()),
    "'0.weight' was moved to meta": lambda model: model.to("meta"),
}


def make_mistakes():
    for text, edit in MISTAKES.items():
        with pytest.raises(snugfit.SnugfitError, match=text):
            trained(edit, True)


def test_edits_that_would_be_lost_are_refused():
    on_ranks(2, make_mistakes)
