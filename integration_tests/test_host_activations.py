"""Activations wait on the host: with eager's results, within both budgets, and with no race."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from host_memory import pinned_bytes
from simulated_streams import Side, simulated_card
from snugfit._hardware.devices import CPU, Hardware, hardware
from snugfit._hardware.host_buffers import measured_link
from snugfit_autochunk._run import transfers

AMPLE = "1GiB"
pytestmark = [
    pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning"),
    pytest.mark.usefixtures("cheap_transfers", "host_of_its_own"),
]


class Deep(nn.Module):
    """Each layer's input is as large as anything that the layer needs at once."""

    def __init__(self, depth=10, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(96, 192), nn.GELU(), nn.Linear(192, 96), nn.Dropout(dropout))
            for _ in range(depth)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
            x = x - x.mean(0)
        return x.square().mean()


class Skips(nn.Module):
    """Five tensors lie idle while the middle runs, and a mean over the rows keeps loops short."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.up = (nn.ModuleList(nn.Linear(96, 96) for _ in range(5)) for _ in "12")

    def forward(self, x):
        kept = []
        for layer in self.down:
            kept.append(x := layer(x).sort(0).values.sort(1).values)
        for layer in self.up:
            x = layer(x).cumsum(0).tanh() * kept.pop()
        return x.square().mean()


def rows(device, count=1009):
    return torch.randn(count * (32 if device == "cuda" else 1), 96, device=device)


def step(function, model, x):
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    torch.manual_seed(1)
    with snugfit.watch(device=x.device) as usage:
        if (loss := function(x)).requires_grad:
            loss.backward()
    return [loss.detach(), *(each.grad for each in model.parameters())], usage.peak_bytes


def minimum(model, x, host_budget):
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.fit(model, 1, host_budget=host_budget).plan(x)
    return refusal.value.minimum_bytes


def check(model, x, budget, host_budget, **options):
    expected, _ = step(model, model, x)
    fitted = snugfit.fit(model, budget, host_budget=host_budget, **options)
    for _ in range(2):
        found, peak = step(fitted, model, x)
        assert_close(found, expected, rtol=1e-3, atol=1e-4)
        assert peak <= budget
    plan = fitted.plan(x)
    assert pinned_bytes() == plan.host_bytes
    return plan


@pytest.mark.parametrize("dropout", [pytest.param(0.0, marks=pytest.mark.slow), 0.3])
def test_saved_tensors_leave_the_device_in_place_of_being_made_again(device, dropout):
    model, x = Deep(dropout=dropout).to(device), rows(device)
    budget = 13 * x.nbytes
    plan = check(model, x, budget, AMPLE)
    assert plan.host_bytes > 5 * x.nbytes and "of activations wait on the host" in repr(plan)
    assert plan._picture.placements[-1].host_bytes == plan.host_bytes and "lives where" in plan._repr_html_()
    assert plan.seconds < snugfit.fit(model, budget, host_budget=0).plan(x).seconds


@pytest.mark.parametrize(("share", "is_used"), [(1, True), (0.02, False)])
def test_they_move_only_where_the_link_is_fast_enough(monkeypatch, share, is_used):
    monkeypatch.undo()
    monkeypatch.setattr(Hardware, "link_bytes_per_second", share * hardware(CPU).rates.bytes_per_second)
    model, x = Deep(), rows("cpu")
    step(model, model, x)
    assert bool(snugfit.fit(model, 13 * x.nbytes, host_budget=AMPLE).plan(x).host_bytes) == is_used


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_skip_connections_wait_on_the_host(device, trains):
    model, x = Skips().to(device), rows(device)
    with torch.set_grad_enabled(trains):
        step(model, model, x)
        least = minimum(model, x, AMPLE)
        assert least < 0.7 * minimum(model, x, 0)
        assert check(model, x, least, AMPLE).host_bytes > 0


@pytest.mark.parametrize("tensors", [0.5, 2.5, 6])
def test_the_host_budget_holds(device, tensors):
    model, x = Deep().to(device), rows(device)
    most = int(tensors * x.nbytes)
    assert (tensors > 1) == (0 < check(model, x, 10 * x.nbytes, most).host_bytes <= most)


@pytest.mark.parametrize("host_budget", [0, "0", "0 GiB", "auto"])
def test_the_cpu_uses_the_host_only_if_it_is_given_a_size(host_budget):
    x = rows("cpu")
    assert "to_host" not in check(Deep(4), x, 8 * x.nbytes, host_budget).code


@pytest.mark.gpu
@pytest.mark.parametrize(("host_budget", "is_used"), [("auto", True), (0, False)])
@torch.no_grad()
def test_a_card_uses_the_host_unless_that_is_forbidden(monkeypatch, host_budget, is_used):
    monkeypatch.undo()
    model, x = Skips().cuda(), rows("cuda")
    assert bool(check(model, x, minimum(model, x, host_budget), host_budget).host_bytes) == is_used
    assert 1e9 < hardware(x.device).link_bytes_per_second < 1e12


@pytest.mark.gpu
def test_measuring_the_link_takes_next_to_nothing_of_a_budget():
    with snugfit.watch("32KiB", device="cuda"):
        assert 1e9 < measured_link.__wrapped__(torch.device("cuda", 0)) < 1e12


@pytest.mark.gpu
def test_a_host_that_pins_nothing_is_only_slower(monkeypatch):
    def refuse(*args):
        raise snugfit.SnugfitError("It could not be pinned.")

    monkeypatch.setattr("snugfit._hardware.host_buffers._pin", refuse)
    model, x = Deep().cuda(), rows("cuda")
    assert check(model, x, 13 * x.nbytes, AMPLE).host_bytes


@pytest.mark.parametrize("host_budget", [-1, "min", "3 parsecs", None, False])
def test_a_bad_host_budget_is_named(host_budget):
    with pytest.raises(snugfit.SnugfitError, match="host_budget"):
        snugfit.fit(Deep(1), host_budget=host_budget)


def test_a_copy_keeps_the_host_budget():
    x = rows("cpu")
    fitted = snugfit.fit(Deep(4), 10 * x.nbytes, host_budget=AMPLE)
    for other in (copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert other.plan(x).host_bytes > 0


def test_one_plan_serves_every_length(device, asked):
    model, most = Deep(6).to(device), rows(device, 1009).nbytes
    fitted = snugfit.fit(model, 13 * most, host_budget=16 * most)
    for count in (1009, 953, 877, 991, 700):
        x = rows(device, count)
        (expected, _), (found, peak) = step(model, model, x), step(fitted, model, x)
        assert_close(found, expected, rtol=1e-3, atol=1e-4)
        assert peak <= 13 * most and pinned_bytes() <= 16 * most
    assert asked.captures == 2 and fitted.plan(x).host_bytes > 0


@pytest.mark.slow
def test_a_compiled_plan_moves_them_too(device):
    model, x = Deep(4).to(device), rows(device)
    assert check(model, x, 10 * x.nbytes, AMPLE, compile=True).host_bytes > 0


def test_calls_that_wait_for_one_backward_pass_keep_their_own_tensors(device):
    model, x = Deep(6).to(device), rows(device)

    def twice(function):
        return lambda x: function(x) * function(x.flip(1))

    def vector(x):  # Its backward pass cannot start before the caller's.
        return model(x) * x[0]

    fitted = snugfit.fit(vector, 13 * x.nbytes, host_budget=AMPLE)
    found, expected = (step(lambda x, f=f: twice(f)(x).sum(), model, x)[0] for f in (fitted, vector))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    once = fitted.plan(x).host_bytes
    assert once < pinned_bytes() <= 2 * once
    for _ in range(3):
        fitted(x)  # A step that is abandoned gives its part of the host back.
    assert pinned_bytes() <= 2 * once


@pytest.mark.parametrize("state_fits", [False, True])
def test_they_wait_on_the_host_beside_offloaded_weights(state_fits):
    model, plain, x = Deep(), Deep(), rows("cpu", 4001 if state_fits else 1009)
    optimizer, budget = torch.optim.SGD(model.parameters(), 0.1), (16 if state_fits else 7) * x.nbytes
    with snugfit.watch(budget):
        fitted, _ = snugfit.offload(model, optimizer, x, device_budget=budget, host_budget=AMPLE)
        fitted(x).backward()
    plain(x).backward()
    assert_close(
        [each.grad.clone() for each in model.parameters()], [each.grad for each in plain.parameters()]
    )
    assert 0 < pinned_bytes() <= fitted.offload_plan.host_bytes


def test_the_host_memory_goes_with_the_plan():
    model, x = Deep(4), rows("cpu")
    step(fitted := snugfit.fit(model, 10 * x.nbytes, host_budget=AMPLE), model, x)
    assert pinned_bytes() > 0
    del fitted
    gc.collect()
    assert pinned_bytes() == 0


@pytest.mark.parametrize(
    "tensor", [torch.randn(5, 7, 3).permute(2, 0, 1), torch.randn(5, 14)[:, ::2], torch.randn(9) > 0]
)
def test_a_tensor_comes_back_whatever_its_layout_and_however_the_host_is_cut_up(tensor):
    host = transfers.HostMemory(tensor.device)
    small = [transfers.to_host(host, torch.zeros(size, dtype=torch.uint8)) for size in (3, 5, 2)]
    del small[::2]
    sent, buffer = transfers.to_host(host, tensor), torch.empty(tensor.shape, dtype=tensor.dtype)
    transfers.to_device(sent, buffer)
    assert len(sent.extents) == 3 and torch.equal(buffer, tensor)


def races(model, x, budget):
    fitted = snugfit.fit(model, budget, host_budget=AMPLE)
    assert fitted.plan(x).host_bytes > 0
    with simulated_card() as card:
        card.adopt(x, Side.CARD)
        for _ in range(2):
            if (loss := fitted(x)).requires_grad:
                loss.backward()
        return card.findings


@pytest.mark.parametrize("trains", [False, True])
def test_nothing_races(trains):
    model, x = Deep(5) if trains else Skips(), rows("cpu", 211)
    with torch.set_grad_enabled(trains):
        assert not races(model, x, 13 * x.nbytes if trains else minimum(model, x, AMPLE))


def test_the_simulation_finds_a_missing_wait(monkeypatch):
    monkeypatch.setattr(transfers.Copy, "wait", lambda self: setattr(self, "_pending", None))
    x = rows("cpu", 211)
    assert any("race" in each for each in races(Deep(5), x, 13 * x.nbytes))
