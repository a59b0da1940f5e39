"""A call that is split over a mesh, and whose sizes change."""

import copy
import gc
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import snugfit
from mesh_runs import language_model, tokens_for
from real_ranks import on_ranks
from sharding_models import whole
from snugfit_autoparallel._lower.local import LocalTrace


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = language_model(layers=1)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


def images():
    block = nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Upsample(None, 2)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *block, nn.Conv2d(8, 1, 3, padding=1))


def layers():
    return nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))


JOBS = {
    "tokens": (Loss, tokens_for, 900 << 10, [601, 500, 503, 502, 557]),
    "images": (images, lambda n: torch.randn(1, 3, n, n - 24), 3 << 20, [144, 192, 168]),
    "rows": (layers, lambda n: torch.randn(n, 16), 3 << 20, [1000, 1201, 1202, 903, 1400]),
}


def compare(job, trains, shape=None):
    """Gives how many plans it had made after the job's sizes, and after others with the same remainders."""
    make, batch_of, budget, sizes = JOBS[job]
    torch.manual_seed(0)
    dense, batches = make().train(trains), [batch_of(n) for n in (*sizes, *(n - 48 for n in sizes[1:]))]
    model = copy.deepcopy(dense)
    options = {"optimizer": torch.optim.SGD(model.parameters()) if trains else None, "device": "cpu"}
    model = snugfit.fit(model, device_budget=budget, mesh=shape or dist.get_world_size(), **options)
    state = sum(each.to_local().nbytes for each in model.parameters())
    plans = []
    for batch in batches:
        with torch.set_grad_enabled(trains), snugfit.watch() as usage:
            result = model(batch)
            result.square().mean().backward() if trains else None
        assert usage.peak_bytes + state + batch.nbytes <= budget
        assert_close(result, expected := dense(batch), atol=2e-5, rtol=1e-4)
        plans.append(snugfit.report(model).plans)
        if trains:
            expected.square().mean().backward()
            found = [whole(each.grad) for each in model.parameters()]
            assert_close(found, [each.grad for each in dense.parameters()], atol=2e-5, rtol=1e-3)
            model.zero_grad()
            dense.zero_grad()
    assert_close(dict(model.named_buffers()), dict(dense.named_buffers()))
    return plans[len(sizes) - 1], plans[-1]


@pytest.mark.parametrize(
    ("job", "trains", "shape"),
    [
        ("tokens", True, (3,)),
        ("images", False, (3,)),
        pytest.param("tokens", True, (2,), marks=pytest.mark.slow),
        pytest.param("tokens", False, (2, 2), marks=pytest.mark.slow),
        pytest.param("images", True, (2,), marks=pytest.mark.slow),
        pytest.param("rows", True, (2, 2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_few_plans_serve_all_sizes_within_the_budget(job, trains, shape):
    ((before, after),) = set(on_ranks(math.prod(shape), compare, job, trains, shape, seconds=500))
    assert after == before <= 1 + math.prod(shape)


def heap_searches():
    searched, search = [], gc.get_referrers
    gc.get_referrers = lambda code: searched.append(getattr(code, "co_filename", "")) or search(code)
    assert compare("rows", False)[1] < 5
    return searched


def test_a_sizes_formula_is_not_taken_for_the_users_code():
    """Looking through the heap for its function took a third of the time to plan a range."""
    assert all("<sizes>" not in each for each in on_ranks(2, heap_searches))


def with_a_fault_on_one_rank():
    if dist.get_rank():
        LocalTrace.generalise = lambda *_: 1 / 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return compare("rows", False), ["ZeroDivisionError" in str(each.message) for each in caught]


def test_each_size_is_planned_alone_if_a_rank_cannot_plan_for_many():
    assert on_ranks(2, with_a_fault_on_one_rank) == [((5, 9), [True]), ((5, 9), [])]


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.both, self.out = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(16, 8)

    def forward(self, z):
        left, right = self.both(self.norm(z)).sigmoid().chunk(2, -1)
        return z + self.out(torch.einsum("bikc,bjkc->bijc", left, right) / z.shape[1])


def divided_pairs(trains, sizes, budget):
    torch.manual_seed(0)
    dense, mesh, plans = Pairs(), init_device_mesh("cpu", (dist.get_world_size(),)), []
    model = copy.deepcopy(dense)
    optimizer = torch.optim.SGD(model.parameters()) if trains else None
    model = snugfit.fit(model, device_budget=budget, mesh=mesh, optimizer=optimizer)
    for z in (torch.randn(1, n, n, 8, requires_grad=trains) for n in sizes):
        rows = distribute_tensor(z.detach(), mesh, [Shard(1)]).requires_grad_(trains)
        with torch.set_grad_enabled(trains), snugfit.watch() as usage:
            result = model(rows)
            result.to_local().sum().backward() if trains else None
        assert usage.peak_bytes + rows.to_local().nbytes <= budget
        assert result.placements != (Replicate(),)
        assert_close(whole(result), expected := dense(z), atol=2e-5, rtol=1e-4)
        plans.append(snugfit.report(model).plans)
        if trains:
            expected.sum().backward()
            found = [whole(each.grad) for each in (rows, *model.parameters())]
            assert_close(found, [each.grad for each in (z, *dense.parameters())], atol=2e-2, rtol=1e-4)
            model.zero_grad()
            dense.zero_grad()
    return plans


@pytest.mark.parametrize(
    ("trains", "budget"), [(False, 3 << 20), pytest.param(True, 6 << 20, marks=pytest.mark.slow)]
)
def test_dtensors_of_many_sizes_share_plans_too(trains, budget):
    sizes = [120, 110, 113, 100, 107, 96, 103, 114]
    (plans, _) = on_ranks(2, divided_pairs, trains, sizes, budget)
    assert plans[-1] == plans[2] <= 3
