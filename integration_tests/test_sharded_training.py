"""A sharded model as its user meets it, on real ranks."""

import copy
import math
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import snugfit
from real_ranks import on_ranks
from sharding_models import assert_same, build, loss_of, outcome, resnet, whole
from snugfit import SnugfitError
from snugfit_autoparallel import Mesh
from snugfit_autoparallel._comm.operators import recording
from snugfit_fx_tracing import LazyInitContext


def free_links(shape):
    """With these even a toy is worth splitting."""
    return Mesh(shape, latency_seconds=1e-12, bytes_per_second=1e15)


def state_of(model):
    return {name: whole(each) for name, each in model.state_dict().items()}


def train(shape, folder):
    mesh = init_device_mesh("cpu", shape)
    for family in ("resnet", "llama"):
        model, inputs = build(family)
        dense = copy.deepcopy(model)
        inputs |= {"labels": inputs["input_ids"]} if family == "llama" else {}
        with torch.no_grad():
            next(model.parameters()).add_(dist.get_rank())  # All take rank 0's.
        options = {"mesh": free_links(shape), "optimizer": torch.optim.AdamW}
        with pytest.raises(snugfit.BudgetError) as refusal:
            snugfit.plan_sharding(model, (), inputs, device_budget=1, **options)
        plan = snugfit.plan_sharding(
            model, (), inputs, device_budget=2 * refusal.value.minimum_bytes, **options
        )
        sharded = snugfit.shard(model, plan, mesh)
        assert {name: each.placements for name, each in sharded.named_parameters()} == plan.placements
        for each in (sharded, dense):
            optimizer = torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-3)
            for rows in (5, 5, 1 + (family == "resnet")):
                with recording() as collectives:
                    result = each(**{k: v[:rows] if torch.is_tensor(v) else v for k, v in inputs.items()})
                    getattr(result, "loss", loss_of(result)).backward()
                assert bool(collectives) == (each is sharded) or rows < 5
                nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        # transformers takes its loss in float32.
        tolerance = 1e-10 if family == "resnet" else 1e-6
        assert_close(state_of(sharded), dense.state_dict(), atol=tolerance, rtol=0)
        with torch.inference_mode():
            assert_same(sharded.eval(), dense.eval(), inputs, 100 * tolerance)
        dcp.save(sharded.state_dict(), checkpoint_id=f"{folder}/{family}")
        dcp.load(loaded := build(family)[0].state_dict(), checkpoint_id=f"{folder}/{family}")
        assert_close(loaded, state_of(sharded), atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(3,), pytest.param((2, 2), marks=pytest.mark.slow)], ids=str)
def test_three_steps_a_short_batch_evaluation_and_a_checkpoint(shape, tmp_path):
    on_ranks(math.prod(shape), train, shape, str(tmp_path))


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4096))

    def forward(self, x):
        return nn.functional.dropout(x * self.scale), nn.functional.dropout(
            x.new_ones(1, 1).expand(64, 1).cumsum(0)
        )


def dropout_differs_across_shards_and_agrees_across_replicas(mesh):
    torch.manual_seed(dist.get_rank())
    model, x = Dropping(), torch.ones(64, 4096)
    plan = snugfit.plan_sharding(model, x, mesh=(2,), placements={"scale": [Shard(0)]})
    sharded = snugfit.shard(model, plan, mesh, gather_outputs=False)
    split, replicated = sharded(x)
    assert split.placements[0].is_shard() and replicated.placements == (Replicate(),)
    for result, agrees in ((split, False), (replicated, True)):
        dist.all_gather(
            both := [torch.empty_like(result.to_local()) for _ in range(2)], result.to_local().detach()
        )
        assert torch.equal(*both) == agrees
    assert split.full_tensor().mean().item() == pytest.approx(1, abs=0.02)
    split.full_tensor().sum().backward()
    assert_close(model.scale.grad.full_tensor(), split.full_tensor().sum(0))
    assert not torch.equal(sharded(x)[0].to_local(), split.to_local())


def a_lazy_model_is_planned_and_then_made(mesh):
    with (context := LazyInitContext()):
        torch.manual_seed(0)
        model, _ = resnet(1)
    with context:
        torch.manual_seed(0)
        dense, _ = resnet(1)
    context.lazy_init_parameters(dense)
    inputs = {"input": torch.randn(3, 3, 13, 13)}
    plan = snugfit.plan_sharding(model, (), inputs, mesh=(2,), placements={"7.weight": Shard(0)})
    assert all(each.is_meta for each in model.parameters())
    sharded = snugfit.shard(model, plan, mesh)
    assert model[7].weight.to_local().shape == (4 - dist.get_rank(), 6)
    assert_same(sharded, dense, inputs, 1e-4)
    spread = distribute_tensor(inputs["input"].requires_grad_(), mesh, [Shard(0)])
    assert_close(outcome(sharded, {"input": spread}), outcome(dense, inputs), atol=1e-4, rtol=1e-4)


def a_lazy_model_with_derived_weights_is_made(mesh):
    def lazy():
        torch.manual_seed(0)
        with LazyInitContext():
            first, second = nn.Linear(6, 8), nn.Linear(8, 4)
            return nn.Sequential(nn.utils.parametrizations.weight_norm(first), nn.utils.weight_norm(second))

    model, dense, inputs = lazy(), LazyInitContext().lazy_init_parameters(lazy()), {"input": torch.ones(4, 6)}
    sharded = snugfit.shard(model, snugfit.plan_sharding(model, (), inputs, mesh=(2,)), mesh)
    assert_same(sharded, dense, inputs, 1e-5)


def mistakes_are_named_on_every_rank(mesh):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(6, 4)
    early, plan = torch.optim.SGD(model.parameters(), 1), snugfit.plan_sharding(model, x, mesh=(2,))
    rank, refused = dist.get_rank(), lambda text: pytest.raises(SnugfitError, match=re.escape(text))
    with refused("mesh of (4,), but this one is (2,)"):
        snugfit.shard(model, snugfit.plan_sharding(model, x, mesh=4), mesh)
    with refused("mesh has 1 devices, but the world 2 ranks"):
        snugfit.shard(model, plan, init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))["b"])
    with refused("different models"):
        snugfit.shard(nn.Linear(4, 4 + rank), plan, mesh)
    with refused("another model: 'weight' is [5, 4] here"):
        snugfit.shard(nn.Linear(4, 5), plan, mesh)
    sharded = snugfit.shard(model, plan, mesh)
    assert isinstance(model.weight, DTensor)
    with refused("DistributedSampler"):
        sharded(x.roll(rank, 0))
    with refused("different calls"):
        sharded(x[rank:])
    with refused("Make it afterwards"):
        early.step()
    with refused("Only plain parameters"):
        snugfit.shard(model, plan, mesh)
    assert sharded(x).shape == (6, 4)


class Odd(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.lstm, self.run = nn.Linear(6, 6), nn.LSTM(6, 6), run
        self.listed, self.own = [self.linear.weight], torch.full((6,), float(dist.get_rank()))

    def forward(self, x, factor=1.0):
        return self.run(self, x) * factor


def state_outside_the_tables_works_or_is_refused(mesh):
    x, pins = torch.ones(5, 6), {"linear.weight": Shard(0), "lstm.weight_hh_l0": Shard(0)}

    def sharded(run, **options):
        plan = snugfit.plan_sharding(model := Odd(run), x, mesh=2, placements=pins)
        return snugfit.shard(model, plan, mesh, **options)

    def recurrent(model, x):
        return model.lstm(x)[0]

    assert_same(sharded(recurrent), Odd(recurrent), {"x": x}, 1e-5)
    with pytest.raises(SnugfitError, match="from before the model was sharded"):
        sharded(lambda model, x: x @ model.listed[0] + model.linear(x))(x)
    with pytest.raises(SnugfitError, match="no buffers must be equal"):
        sharded(lambda model, x: model.linear(x) * model.own)(x)
    with pytest.raises(SnugfitError, match="numbers"):
        sharded(lambda model, x: model.linear(x))(x, 2.0 + dist.get_rank())
    with pytest.raises(SnugfitError, match="needs gather_outputs=True"):
        sharded(lambda model, x: setattr(model, "last", y := model.linear(x)) or y, gather_outputs=False)(x)


def on_two_ranks():
    mesh = init_device_mesh("cpu", (2,))
    dropout_differs_across_shards_and_agrees_across_replicas(mesh)
    a_lazy_model_is_planned_and_then_made(mesh)
    a_lazy_model_with_derived_weights_is_made(mesh)
    mistakes_are_named_on_every_rank(mesh)
    state_outside_the_tables_works_or_is_refused(mesh)


def test_dropout_lazy_models_and_mistakes():
    on_ranks(2, on_two_ranks)


def lose_a_rank():
    model, x = nn.Linear(4, 4), torch.ones(6, 4)
    sharded = snugfit.shard(model, snugfit.plan_sharding(model, x, mesh=2), init_device_mesh("cpu", (2,)))
    if dist.get_rank():
        os._exit(0)
    with pytest.raises(SnugfitError) as caught:
        sharded(x)
    return str(caught.value)


def test_a_rank_that_dies_ends_in_an_error():
    (message,) = on_ranks(2, lose_a_rank, dying=[1])
    # The closed connection is noticed, and not only the group's timeout.
    assert re.search("probably died.*(closed|reset) by peer", message), message
