"""What goes wrong on one rank is an error on all, on a mesh and when offloaded."""

import os
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import snugfit
from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit.internal.ranks import Channel

WAYS = {"offloaded": {}, "a batch each": {"mesh": 2, "data_parallel": True}, "one batch": {"mesh": 2}}
each_way = pytest.mark.parametrize("way", WAYS)


class Scaled(nn.Sequential):
    def forward(self, ids, scale=1):
        return self[2](self[1](self[0](ids) * scale))


def fitted(way):
    """With its optimizer and a copy that is left alone."""
    torch.manual_seed(0)
    plain, model = (Scaled(nn.Embedding(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)) for _ in range(2))
    model.load_state_dict(plain.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"device_budget": "8MiB", "device": "cpu", **WAYS[way]}
    return snugfit.fit(model, optimizer=optimizer, **options), optimizer, plain


def step(model, optimizer, ids=(1, 2, 3), hook=torch.clone):
    """The hook runs late in the backward pass."""
    (scale := torch.ones(8, requires_grad=True)).register_hook(hook)
    model(torch.tensor(ids), scale).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def broken(gradient):
    raise ZeroDivisionError("in a hook")


def fail_on_one(way):
    (model, optimizer, plain), is_odd = fitted(way), dist.get_rank() == 1
    with pytest.raises((SnugfitError, IndexError), match=r"index out of range|different batches"):
        step(model, optimizer, (1, 2, 7 if is_odd else 3))
    optimizer.zero_grad()
    assert_close(model(torch.arange(3)), plain(torch.arange(3)))


@each_way
def test_an_error_in_one_ranks_call_is_raised_on_all_and_they_can_go_on(way):
    on_ranks(2, fail_on_one, way, seconds=120)


def go_astray(way, mistake):
    os.environ["SNUGFIT_TIMEOUT_SECONDS"] = "8"
    (model, optimizer, _), is_odd = fitted(way), dist.get_rank() == 1
    step(model, optimizer)
    if is_odd and mistake == "dies":
        step(model, optimizer, hook=lambda _: os._exit(0))
    if is_odd and mistake == "stays away":
        time.sleep(12)
        os._exit(0)
    with pytest.raises((SnugfitError, ZeroDivisionError)) as caught:
        step(model, optimizer, hook=broken if is_odd else torch.clone)
    return str(caught.value)


@each_way
def test_a_rank_that_dies_in_a_step_is_an_error_on_the_others(way):
    assert "probably died" in on_ranks(2, go_astray, way, "dies", seconds=120, dying=[1])[0]


@pytest.mark.parametrize("way", ["offloaded", pytest.param("a batch each", marks=pytest.mark.slow)])
def test_a_rank_that_stays_away_is_given_the_timeout(way):
    (message,) = on_ranks(2, go_astray, way, "stays away", seconds=120, dying=[1])
    assert "within 8 s" in message and "Timed out" in message


@each_way
def test_a_backward_pass_that_fails_on_one_rank_is_an_error_on_all(way):
    first, second = on_ranks(2, go_astray, way, "raises", seconds=120)
    assert second == "in a hook" and "On rank 1: Its backward pass raised" in first


def skip_a_call(way):
    model, optimizer, _ = fitted(way)
    with pytest.raises(SnugfitError, match="out of step"):
        optimizer.step() if dist.get_rank() else step(model, optimizer)


def test_a_skipped_call_is_named():
    on_ranks(2, skip_a_call, "one batch", seconds=120)


def refuse_one(way):
    model, optimizer, _ = fitted(way)
    with pytest.raises(snugfit.BudgetError) as refusal:
        step(model, optimizer, [1] * (2_000_000 if dist.get_rank() else 3))
    return refusal.value.minimum_bytes


@pytest.mark.parametrize("way", ["offloaded", "a batch each"])
def test_a_refusal_on_one_rank_names_the_same_budget_on_all(way):
    first, second = on_ranks(2, refuse_one, way, seconds=120)
    assert first == second > 8 << 20


def refuse_one_of_two_batches(other_rows):
    os.environ["SNUGFIT_TIMEOUT_SECONDS"] = "60"
    model = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8))
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": 0, "device": "cpu"}
    model = snugfit.fit(model, device_budget="1MiB", mesh=(2, 2), **options)
    with pytest.raises(snugfit.BudgetError) as refusal:
        model(torch.ones(other_rows if dist.get_rank() < 2 else 100_000, 8))
    model(torch.ones(4, 8)).sum().backward()
    assert f"{refusal.value.minimum_bytes:,} bytes" in str(refusal.value)
    return refusal.value.minimum_bytes


def refuse_split_batches():
    """The other batch's ranks are still planning as they hear of it, or are refused too."""
    return {refuse_one_of_two_batches(rows) for rows in (1000, 50_000)}


def test_a_refusal_of_one_split_batch_names_the_same_budget_on_all_and_they_can_go_on():
    assert len(set.union(*on_ranks(4, refuse_split_batches, seconds=200))) == 1


def swallow_another_ranks_error():
    os.environ["SNUGFIT_TIMEOUT_SECONDS"] = "20"
    channel = Channel.current()
    with pytest.raises((SnugfitError, ZeroDivisionError), match="in a hook"), channel.together():
        if dist.get_rank():
            broken(None)
        with suppress(SnugfitError):
            channel.collect(None)
        channel.collect(None)
    return channel.collect(dist.get_rank())


def test_a_rank_that_catches_anothers_error_inside_a_call_still_leaves_the_call():
    assert on_ranks(2, swallow_another_ranks_error, seconds=120) == [[0, 1]] * 2
