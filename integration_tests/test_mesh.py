"""`snugfit.fit` with a mesh, on real ranks, against one device."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import snugfit
from mesh_runs import language_model, smallest_budget, state_of, tokens_for
from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit.internal.ranks import Channel


def train(shape, data_parallel, device):
    """Each batch has a length of its own, and each loss a scale."""
    mesh, axes = init_device_mesh(device, shape, mesh_dim_names=("a", "b")[: len(shape)]), []
    axes = (
        range(len(shape)) if data_parallel is True else [mesh.mesh_dim_names.index(x) for x in data_parallel]
    )
    count = math.prod(shape[at] for at in axes)
    own = sum(mesh.get_coordinate()[at] * math.prod(shape[x] for x in axes if x > at) for at in axes)
    dense, model = language_model().to(device), language_model(seed=dist.get_rank())
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-3) for each in (dense, model)]
    options = {"optimizer": optimizers[1], "max_grad_norm": 0.5, "outputs": ("loss",)}
    model = snugfit.fit(model, device_budget="64MiB", mesh=mesh, data_parallel=data_parallel, **options)
    assert all(isinstance(each, DTensor) for each in optimizers[1].param_groups[0]["params"])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for step in range(3):
        for part in range(2):
            batches = [
                tokens_for(11 + (step + 3 * at) % 5 * bool(axes) + part, seed=at + step)
                for at in range(count)
            ]
            losses = [dense(x.to(device), labels=x.to(device)).loss for x in batches]
            (sum(loss * (1 + at) for at, loss in enumerate(losses)) / count).backward()
            loss = model(batches[own], labels=batches[own]).loss
            assert_close(loss, losses[own])
            (loss * (1 + own)).backward()
        norm = nn.utils.clip_grad_norm_(dense.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert optimizers[1].grad_norm == pytest.approx(norm.item(), rel=1e-4)
    assert_close(state_of(model), dense.state_dict(), atol=1e-5, rtol=0)
    prompt, options = tokens_for(5, seed=own).to(device), {"max_new_tokens": 2 + own, "do_sample": False}
    assert torch.equal(model.eval().generate(prompt, **options), dense.eval().generate(prompt, **options))
    return snugfit.report(model).calls


@pytest.mark.parametrize(
    ("shape", "data_parallel"),
    [
        ((3,), True),
        ((2,), ()),
        pytest.param((2, 2), ("a",), marks=pytest.mark.slow),
        pytest.param((2, 2), ("b",), marks=pytest.mark.slow),
        pytest.param((2, 2), True, marks=pytest.mark.slow),
        pytest.param((3,), (), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_training_and_generation_match_one_device(shape, data_parallel):
    assert on_ranks(math.prod(shape), train, shape, data_parallel, "cpu", seconds=500) == [7] * math.prod(
        shape
    )


@pytest.mark.gpu
@pytest.mark.parametrize("data_parallel", [True, ()], ids=str)
def test_two_ranks_that_share_a_card_match_it_too(data_parallel):
    assert on_ranks(2, train, (2,), data_parallel, "cuda") == [7, 7]


def train_within(data_parallel, share, device):
    """From the smallest budget, with dropout, bfloat16 and uneven shards."""
    world, ids = dist.get_world_size(), tokens_for(151 - 20 * dist.get_rank() * data_parallel)

    def run(budget):
        model = language_model(width=32, layers=1, attention_dropout=0.1)
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"mesh": world, "data_parallel": data_parallel, "device": device, "dtype": torch.bfloat16}
        with snugfit.watch(device=device) as usage:
            model = snugfit.fit(
                model, device_budget=budget, optimizer=optimizer, outputs=("loss",), **options
            )
            losses = []
            for _ in range(4):
                losses.append(loss := model(ids, labels=ids, use_cache=False).loss)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert all(each.dtype == torch.float32 for each in model.parameters())
        assert losses[-1] < losses[0]
        return usage.peak_bytes

    budget = int(smallest_budget(run) * share)
    assert 0.5 * budget / share < (peak := run(budget)) <= budget, (peak, budget)


@pytest.mark.parametrize("data_parallel", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("share", [1, pytest.param(1.5, marks=pytest.mark.slow)])
def test_the_budget_that_a_refusal_names_holds(data_parallel, share):
    on_ranks(3, train_within, data_parallel, share, "cpu", seconds=500)


def mistakes():
    def refused(kind, text, model=None, **options):
        with pytest.raises(kind, match=text):
            snugfit.fit(model or nn.Linear(4, 4), **{"mesh": 2, "device": "cpu", **options})

    refused(SnugfitError, "3 devices, but the world 2 ranks", mesh=3)
    refused(ValueError, "axes of the mesh", data_parallel="rows")
    refused(SnugfitError, 'not "min"', budget="min")
    refused(ValueError, "needs a mesh", mesh=None, data_parallel=True)
    refused(TypeError, "must be a torch.nn.Module", model=len)
    refused(SnugfitError, "only one has", model=nn.Linear(4, 4 + dist.get_rank()))
    refused(SnugfitError, "not among the model's", optimizer=torch.optim.SGD(nn.Linear(1, 1).parameters()))
    model = nn.Linear(400, 400)
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    refused(SnugfitError, "Use bfloat16", model, optimizer=optimizer, dtype=torch.float16)
    refused(snugfit.BudgetError, "optimizer state", model, optimizer=optimizer, device_budget="1MiB")
    assert_close(model.state_dict(), before)
    with pytest.raises(SnugfitError, match="data_parallel=True"):
        snugfit.fit(model, mesh=2, device="cpu")(torch.full((2, 400), float(dist.get_rank())))
    table = snugfit.fit(nn.Embedding(6, 4, max_norm=1), mesh=2, device="cpu", data_parallel=True)
    with pytest.raises(SnugfitError, match="writes into the weight 'weight'"):
        table(torch.arange(3))


def test_mistakes_are_named():
    on_ranks(2, mistakes)


def tell_each_other():
    channel = Channel.current()
    with snugfit.watch() as usage:
        told = channel.collect("x" * 100_000 * channel.rank)
    return [len(each) for each in told], usage.peak_bytes


def test_what_ranks_tell_each_other_takes_nothing_from_a_budget():
    for lengths, peak in on_ranks(2, tell_each_other):
        assert lengths == [0, 100_000] and peak < 4096
