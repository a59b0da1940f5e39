"""A run on a mesh is saved, killed, and resumed on another."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import snugfit
from mesh_runs import state_of
from real_ranks import on_ranks
from snugfit_elixir_chunk import load_training_state, save_training_state

OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.05, eps=1e-3),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    "NAdam": lambda weights: torch.optim.NAdam(weights, 0.05, eps=1e-3),
}


class Net(nn.Module):
    """Some ranks have no row of `last`, and all have all of `scale`."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last, self.scale = nn.Linear(5, 7), nn.Linear(7, 2), nn.Parameter(torch.rand(()))
        self.register_buffer("offset", torch.randn(5))

    def forward(self, x):
        return (self.last(self.first(x + self.offset).tanh()) * self.scale).sin().mean()


def started(kind, shape, seed=0):
    """With no shape it is offloaded."""
    model = Net(seed)
    optimizer, mesh = OPTIMIZERS[kind](model.parameters()), shape and init_device_mesh("cpu", shape)
    options = {"mesh": mesh, "data_parallel": True} if shape else {}
    return snugfit.fit(model, device="cpu", device_budget="8MiB", optimizer=optimizer, **options), optimizer


def train(model, optimizer, steps):
    for step in steps:
        model(torch.arange(15.0).view(3, 5).add(step).cos()).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9


def run_until_killed(kind, shape, folder, when):
    model, optimizer = started(kind, shape)
    train(model, optimizer, range(2))
    save_training_state(folder, model, optimizer, extra={"steps": 2})
    if when is None:
        return
    if dist.get_rank() == 1 and when == "step":
        model.first.weight.register_post_accumulate_grad_hook(lambda _: os._exit(0))
    elif dist.get_rank() == 1:
        os.fsync = lambda _: os._exit(0)
    with pytest.raises(snugfit.SnugfitError, match="probably died"):
        train(model, optimizer, [2])
        save_training_state(folder, model, optimizer, extra={"steps": 3})


def resume(kind, shape, folder):
    model, optimizer = started(kind, shape, seed=1)
    for _ in range(2):  # Into an optimizer that has no state yet, and one that has.
        train(model, optimizer, range(load_training_state(folder, model, optimizer)["steps"], 5))
        train(plain := Net(0), OPTIMIZERS[kind](plain.parameters()), range(5))
        assert_close(state_of(model), plain.state_dict())


@pytest.mark.parametrize(
    ("kind", "before", "when", "after"),
    [
        ("AdamW", (2,), "save", (3,)),
        ("NAdam", (2,), "step", (2, 2)),
        ("AdamW", None, None, (3,)),
        ("SGD", (3,), None, None),
        pytest.param("AdamW", (2, 2), None, None, marks=pytest.mark.slow),
        pytest.param("NAdam", None, None, (3,), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_resumes_elsewhere_as_if_it_had_never_stopped(kind, before, when, after, tmp_path):
    on_ranks(math.prod(before or [2]), run_until_killed, kind, before, tmp_path, when, dying=[1] * bool(when))
    on_ranks(math.prod(after or [2]), resume, kind, after, tmp_path)


def load_into_another(folder):
    save_training_state(folder, *started("AdamW", (2,)))
    model, optimizer = started("SGD", (2,), seed=1)
    with pytest.raises(snugfit.SnugfitError, match=r"nothing has changed.*another optimizer"):
        load_training_state(folder, model, optimizer)
    assert_close(state_of(model), Net(1).state_dict())
    with pytest.raises(snugfit.SnugfitError, match="must be the one"):
        save_training_state(folder, model, OPTIMIZERS["SGD"](Net(0).parameters()))


def test_another_optimizer_is_refused_with_nothing_changed(tmp_path):
    on_ranks(2, load_into_another, tmp_path)


def carry_on():
    plain, model = Net(0), Net(0)
    first, second = (OPTIMIZERS["NAdam"](each.parameters()) for each in (plain, model))
    train(plain, first, range(4))
    train(model, second, range(2))
    model = snugfit.fit(model, device="cpu", mesh=2, data_parallel=True, optimizer=second)
    train(model, second, range(2, 4))
    assert_close(state_of(model), plain.state_dict())


def test_an_optimizer_brings_its_state_onto_a_mesh():
    on_ranks(2, carry_on)
