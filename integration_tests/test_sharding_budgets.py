"""The budget holds on real ranks, measured, also where each rank has to chunk and recompute."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import snugfit
from real_ranks import on_ranks
from sharding_models import Residual, assert_same


def train_within(share):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 12, 3), *(Residual(12) for _ in range(3)), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(12, 500)).double()
    dense, images = copy.deepcopy(model), torch.randn(8, 3, 34, 34, dtype=torch.float64)
    options = {"mesh": 2, "optimizer": torch.optim.AdamW, "placements": {"6.weight": Shard(0)}}
    budget = int(share * snugfit.plan_sharding(model, images, **options).peak_bytes)
    plan = snugfit.plan_sharding(model, images, device_budget=budget, **options)
    with snugfit.watch() as usage:
        sharded, batch = snugfit.shard(model, plan, init_device_mesh("cpu", (2,))), images.clone()
        optimizer = torch.optim.AdamW(sharded.parameters(), 0)
        for _ in range(2):
            nn.functional.cross_entropy(sharded(batch), torch.arange(8)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 0.85 * plan.peak_bytes < usage.peak_bytes <= plan.peak_bytes <= budget, (usage.peak_bytes, plan)
    dense(images), dense(images)
    assert_same(sharded, dense, {"input": images})
    return "is fitted" in repr(plan)


@pytest.mark.parametrize(
    ("share", "is_fitted"), [pytest.param(1, False, marks=pytest.mark.slow), (0.55, True)]
)
def test_a_training_step_stays_within_the_plan(share, is_fitted):
    assert on_ranks(2, train_within, share) == [is_fitted] * 2


def infer_within(shares):
    from snugfit_models import Evoformer

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with snugfit.watch() as alone:
        dense, inputs = Evoformer(32, 16).eval(), (torch.randn(1, 16, 96, 32), torch.randn(1, 96, 96, 16))
        expected = dense(*inputs)
    mesh, fitted = init_device_mesh("cpu", (4,)), []
    for share in shares:
        model = copy.deepcopy(dense)
        plan = snugfit.plan_sharding(model, inputs, mesh=4, device_budget=share * alone.peak_bytes)
        with snugfit.watch(share * alone.peak_bytes):
            found = snugfit.shard(model, plan, mesh)(*(each.clone() for each in inputs))
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        fitted.append("is fitted" in repr(plan))
    return fitted


@pytest.mark.parametrize("shares", [(0.4,), pytest.param((0.4, 0.2), marks=pytest.mark.slow)], ids=str)
def test_one_input_is_spread_over_four_ranks(shares):
    assert on_ranks(4, infer_within, shares) == [[share < 0.4 for share in shares]] * 4


def test_weights_make_way_for_activations_that_would_be_recomputed():
    """Replicated, they fit too, and save a few collectives."""
    with torch.device("meta"):
        model = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(512, 512, bias=False), nn.Tanh())))
        rows = torch.empty(32_768, 512)
    options = {"mesh": 4, "optimizer": torch.optim.AdamW, "device_budget": "170MiB", "gather_outputs": False}
    whole = {name: Replicate() for name, _ in model.named_parameters()}
    pins = ({"input": Shard(0)}, {"input": Shard(0), **whole})
    own, replicated = (snugfit.plan_sharding(model, rows, placements=each, **options) for each in pins)
    assert own.seconds < 0.99 * replicated.seconds
