"""Optimizers with no fused update: their own `step` runs on whole weights, a few at a time."""

import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import snugfit
from offload_models import net, offloaded, take_steps, tight_budget, tokens
from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit_elixir_chunk import load_training_state, save_training_state

BUDGET = "900KB"
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


class Signs(optim.Optimizer):
    """It counts its steps in two places, and knows some weights by their identity and some by position."""

    def __init__(self, weights):
        super().__init__(weights := list(weights), {"lr": 1e-2, "count": 0})
        self.slow, self.calls = {id(weights[3])}, 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            for at, weight in enumerate(group["params"]):
                if weight.grad is not None:
                    history = self.state[weight].setdefault("history", [torch.zeros_like(weight)] * 2)
                    history[:] = history[1], weight.grad.tanh()
                    rate = group["lr"] / (self.calls + group["count"] + at) / (1 + (id(weight) in self.slow))
                    weight.sub_(sum(history) * rate)


class GloballyClipped(optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 100.0)
        super().step()


def library(module, name, **settings):
    return lambda weights: getattr(pytest.importorskip(module), name)(weights, **settings)


OPTIMIZERS = {
    "Adafactor": optim.Adafactor,
    "Muon": lambda weights: optim.Muon([each for each in weights if each.ndim == 2], 1e-2),
    "RMSprop": partial(optim.RMSprop, lr=1e-3, momentum=0.9, centered=True, eps=1e-3),
    "NAdam": partial(optim.NAdam, eps=1e-4),
    "ASGD": optim.ASGD,
    "Adagrad, whose state exists from the start": partial(optim.Adagrad, eps=1e-3),
    "a user's own": Signs,
}


def uneven_steps(model, optimizer, device, max_grad_norm=None):
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(4):
        model(tokens(step, device=device), skip=[1] * (step in (0, 2))).backward()
        if max_grad_norm:
            weights = [each for group in optimizer.param_groups for each in group["params"]]
            torch.nn.utils.clip_grad_norm_(weights, max_grad_norm)
        optimizer.step()
        scheduler.step()
        model.zero_grad()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_state_are_the_plain_optimizers(name, device):
    model, plain, calls = net(), net().to(device), []
    with snugfit.watch(BUDGET, device=device):
        model, optimizer = offloaded(
            model, OPTIMIZERS[name], device=device, device_budget=BUDGET, max_grad_norm=0.5
        )
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        uneven_steps(model, optimizer, device)
    uneven_steps(plain, reference := OPTIMIZERS[name](plain.parameters()), device, 0.5)
    assert model.offload_plan.host_bytes and isinstance(optimizer, type(reference)) and len(calls) == 4
    if name == "Muon":  # It iterates in bfloat16, which magnifies the rounding of the clip.
        start, found, expected = (each.state_dict()["head.weight"].cpu() for each in (net(), model, plain))
        assert (found - expected).norm() < 0.05 * (expected - start).norm()
    else:
        assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
        assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], **CLOSE)
    assert optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(library("bitsandbytes.optim", "AdamW8bit", eps=1e-4), id="bitsandbytes"),
        pytest.param(library("torchao.optim", "AdamW8bit", eps=1e-4), id="torchao", marks=pytest.mark.slow),
    ],
)
def test_low_bit_state_stays_low_bit(make, device, tmp_path):
    def started():
        return offloaded(net(width=256, layers=3), make, device=device, device_budget="2.6MB")

    plain, (model, optimizer) = net(width=256, layers=3).to(device), started()
    with torch.compiler.set_stance("force_eager"):
        take_steps(plain, reference := make(plain.parameters()), 4, device)
        losses = take_steps(model, optimizer, 4, device)
        assert model.offload_plan.host_bytes
        assert_close(model.state_dict(), plain.state_dict(), **CLOSE | {"atol": 3e-4})
        save_training_state(tmp_path, model, optimizer)
        load_training_state(tmp_path, *(other := started()))
        assert take_steps(*other, 3, device) == take_steps(model, optimizer, 3, device) != losses[:3]
    assert {type(each) for each in optimizer.state[model.head.weight].values()} == {
        type(each) for each in reference.state[plain.head.weight].values()
    }


@pytest.mark.parametrize("when", ["before", "after"])
def test_training_resumes_from_a_plain_optimizers_state(when, device):
    make, plain, model = OPTIMIZERS["NAdam"], net().to(device), net()
    take_steps(plain, reference := make(plain.parameters()), device=device)
    model.load_state_dict(plain.state_dict())
    optimizer, saved = make(model.parameters(), lr=7.0), copy.deepcopy(reference.state_dict())
    if when == "before":
        optimizer.load_state_dict(saved)
    model, optimizer = snugfit.offload(model, optimizer, tokens(device=device), device_budget=BUDGET)
    if when == "after":
        optimizer.load_state_dict(saved)
    take_steps(model, optimizer, device=device), take_steps(plain, reference, device=device)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


def test_narrow_weights_are_stepped_on_their_masters(device):
    make, plain = partial(optim.RMSprop, lr=1e-6), net().to(device)
    model, optimizer = offloaded(net(), make, device=device, device_budget=BUDGET, dtype=torch.bfloat16)
    take_steps(model, optimizer, 1, device), take_steps(plain, make(plain.parameters()), 1, device)
    before = net().head.weight.detach()
    found, expected = (each.state_dict()["head.weight"].cpu() - before for each in (model, plain))
    assert (found - expected).norm() < 0.2 * expected.norm()
    assert optimizer.state[model.head.weight]["square_avg"].dtype is torch.float32


@pytest.mark.slow
def test_the_minimum_has_room_for_the_step(device):
    model, args = net(width=200), (tokens(rows=1, length=2, device=device),)
    optimizer = optim.RMSprop(model.parameters(), momentum=0.9, centered=True)
    minimum = tight_budget(model, optimizer, args)
    with snugfit.watch(minimum, device=device):
        model, optimizer = snugfit.offload(model, optimizer, args, device_budget=minimum)
        for _ in range(2):
            model(*args).backward()
            optimizer.step()


def test_one_that_couples_the_weights_is_refused_by_name_and_left_as_it_was():
    model, state = net(), torch.get_rng_state()
    optimizer = GloballyClipped(model.parameters(), 0.1)
    with pytest.raises(SnugfitError, match=r"GloballyClipped cannot be offloaded: .* depends on the others"):
        snugfit.offload(model, optimizer, tokens())
    assert type(optimizer) is GloballyClipped and torch.equal(state, torch.get_rng_state())


def test_one_that_hides_its_state_in_another_is_refused_and_its_state_is_counted():
    model, lookahead = net(), pytest.importorskip("timm.optim").Lookahead
    optimizer = lookahead(optim.Adam(model.parameters()))
    with pytest.raises(SnugfitError, match=r"Lookahead cannot be offloaded: .* outside its `state`"):
        snugfit.offload(model, optimizer, tokens())
    found = snugfit.estimate(model, (tokens(),), optimizer=optimizer)
    assert found.optimizer_bytes > 1.9 * found.parameter_bytes


def on_two_ranks(folder):
    make, plain, rank = optim.Adafactor, net(), torch.distributed.get_rank()
    (model, optimizer), reference = offloaded(net(), make, device_budget=BUDGET), make(plain.parameters())
    for step in range(3):
        model(tokens(step + 5 * rank)).backward()
        optimizer.step(), optimizer.zero_grad()
        (sum(plain(tokens(step + 5 * each)) for each in range(2)) / 2).backward()
        reference.step(), reference.zero_grad()
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    save_training_state(folder, model, optimizer)
    torch.save(reference.state_dict()["state"], folder / f"expected {rank}.pt")


def test_ranks_step_together_and_one_resumes_their_run(tmp_path):
    on_ranks(2, on_two_ranks, tmp_path)
    load_training_state(tmp_path, *(pair := offloaded(net(seed=1), optim.Adafactor, device_budget=BUDGET)))
    assert_close(pair[1].state_dict()["state"], torch.load(tmp_path / "expected 0.pt"), **CLOSE)
