"""Measured memory, from start-up on. On the CPU, host state is mapped past the allocator that is watched."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from offload_models import engine_of, net, offloaded, take_steps, tight_budget, tokens
from snugfit import BudgetError, SnugfitError
from snugfit_fx_tracing import LazyInitContext


def sgd(weights):
    return torch.optim.SGD(weights, 0.1, momentum=0.9)


def stack():
    return nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(64, 256), (256, 64)] * 2))


def host_bytes(model):
    stores = (
        each for b in engine_of(model).bundles for each in (*b.state.values(), *(c.shard for c in b.chunks))
    )
    return sum(each.nbytes for each in stores if each.is_cpu and not each.untyped_storage().resizable())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("budget", [1_900_000, 3_500_000, 20_000_000])
def test_the_device_budget_holds_from_start_up(budget, dtype, device):
    with LazyInitContext():
        model = net("tied", layers=8, width=128)
    with snugfit.watch(budget, device=device) as usage:
        model, optimizer = offloaded(
            model, device=device, device_budget=budget, dtype=dtype, max_grad_norm=1.0
        )
        take_steps(model, optimizer, device=device)
    plan = model.offload_plan
    used = 0.55 if device == "cpu" else 0.6  # The CPU's meter does not see the updating threads' scratch.
    assert used * plan.device_bytes <= usage.peak_bytes <= plan.device_bytes
    assert plan.device_bytes <= budget and host_bytes(model) <= plan.host_bytes <= host_bytes(model) + 200_000
    assert (plan.host_bytes == 0) == (budget > 10**7)
    assert all(word in repr(plan) for word in ("device", "host", "Predicted step time"))


def test_a_refusal_changes_nothing_and_its_minimum_works():
    model, plain = net(layers=1), net(layers=1)
    optimizer, state = sgd(model.parameters()), torch.get_rng_state()
    minimum = tight_budget(model, optimizer, tokens())
    assert {type(each) for each in model.parameters()} == {nn.Parameter} and type(
        optimizer
    ) is torch.optim.SGD
    assert not any(map(vars, model.parameters())) and torch.equal(torch.get_rng_state(), state)
    assert take_steps(model, optimizer) == take_steps(plain, reference := sgd(plain.parameters()))
    with pytest.raises(BudgetError, match=f"{minimum:,} bytes"):
        snugfit.offload(model, optimizer, tokens(), device_budget=minimum * 0.9)
    with snugfit.watch(minimum):
        model, optimizer = snugfit.offload(model, optimizer, tokens(), device_budget=minimum)
        losses = take_steps(model, optimizer)
    assert losses == pytest.approx(take_steps(plain, reference))


def test_the_host_budget_holds_and_has_a_minimum():
    with pytest.raises(BudgetError, match="smallest host_budget") as refusal:
        offloaded(stack(), args=torch.ones(64), device_budget="900KB", host_budget="1KB")
    model, _ = offloaded(
        stack(), args=torch.ones(64), device_budget="900KB", host_budget=refusal.value.minimum_bytes
    )
    assert 0 < host_bytes(model) <= refusal.value.minimum_bytes


def test_a_containers_limit_cuts_the_budgets(monkeypatch, tmp_path):
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (group / "memory.max").write_text("900000")
    (group / "memory.current").write_text("800000")
    monkeypatch.setattr("snugfit._hardware.host_memory.ROOT", tmp_path)
    with pytest.raises(BudgetError, match="all that is free for this rank"):
        offloaded(stack(), args=torch.ones(64), host_budget="64GiB")


def test_budgets_that_are_given_need_no_word_from_the_system(monkeypatch, tmp_path):
    monkeypatch.setattr("snugfit._hardware.host_memory.ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", (tmp_path / "proc/meminfo").read_text)
    with pytest.raises(SnugfitError, match="Give device_budget and host_budget"):
        offloaded(stack(), args=torch.ones(64), device_budget="900KB")
    model, _ = offloaded(stack(), args=torch.ones(64), device_budget="900KB", host_budget="2MB")
    assert 0 < host_bytes(model) <= 2_000_000


def test_activations_that_crowd_the_budget_are_chunked(device):
    batch, plain = tokens(rows=8, length=67, device=device), net(layers=2).to(device)
    budget = snugfit.estimate(plain, batch).peak_bytes * 3 // 4
    model = net(layers=2)
    with snugfit.watch(budget, device=device):
        model, optimizer = offloaded(model, sgd, (batch,), device_budget=budget)
        model(batch).backward()
        optimizer.step()
    plain(batch).backward()
    sgd(plain.parameters()).step()
    assert "Activations are chunked" in repr(model.offload_plan)
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_a_larger_batch_drives_state_to_the_host_and_a_huge_one_is_refused():
    model, plain, budget = net(), net(), 1_500_000
    batches = [tokens(rows=rows) for rows in (2, 20, 2)]
    with snugfit.watch(budget):
        model, optimizer = offloaded(model, sgd, device_budget=budget)
        assert model.offload_plan.host_bytes == 0
        for batch in batches:
            model(batch).backward()
        optimizer.step()
    assert host_bytes(model) > 0
    with torch.no_grad(), pytest.raises(BudgetError, match="even with all the state on the host"):
        model(tokens(rows=30_000))
    sum(map(plain, batches)).backward()
    sgd(plain.parameters()).step()
    assert_close(model.state_dict(), plain.state_dict())


def test_a_loss_outside_the_model_has_room():
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(24)), nn.Linear(64, 700)), torch.randn(64, 64)
    with snugfit.watch(budget := 2_500_000):
        model, optimizer = offloaded(model, args=(x,), device_budget=budget)
        for _ in range(2):
            logits = model(x)
            nn.functional.cross_entropy(logits, torch.arange(64)).backward()
            optimizer.step()
    assert model.offload_plan.host_bytes


def test_with_no_optimizer_weights_are_streamed(device):
    model = net(layers=12)
    expected = copy.deepcopy(model).to(device)(batch := tokens(device=device))
    with snugfit.watch(budget := sum(each.nbytes for each in model.parameters()) // 4, device=device):
        model, optimizer = offloaded(model, None, device=device, device_budget=budget)
        found = model(batch)
    assert optimizer is None and not found.requires_grad
    assert_close(found, expected)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.experts = nn.Linear(48, 8), nn.ModuleList(nn.Linear(48, 480) for _ in range(8))

    def forward(self, x):
        chosen = self.router(x).argmax(-1)
        return sum(self.experts[at](x[chosen == at]).square().mean() for at in chosen.unique().tolist())


def test_a_model_that_routes_by_its_data_trains_and_is_marked():
    x, plain, model = torch.randn(3, 5, 48), Routed(), Routed()
    with pytest.warns(UserWarning, match="unverified"), snugfit.watch(budget := 1_200_000):
        model, optimizer = offloaded(model, sgd, (x[0],), device_budget=budget)
        for batch in x:
            model(batch).backward(), optimizer.step(), optimizer.zero_grad()
    reference = sgd(plain.parameters())
    for batch in x:
        plain(batch).backward(), reference.step(), reference.zero_grad()
    assert not model.offload_plan.verified and "Unverified" in repr(model.offload_plan)
    assert_close(model.state_dict(), plain.state_dict())


def sharing(kind):
    model = net()
    model.alias = kind(model.embed.weight.data[1:])
    return model


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (TypeError, "Module", lambda: snugfit.offload(torch.tanh, None, ())),
        (TypeError, "instance", lambda: snugfit.offload(net(), torch.optim.AdamW, ())),
        (TypeError, "kwargs", lambda: offloaded(net(), args={"tokens": tokens()})),
        (ValueError, "dtype", lambda: offloaded(net(), dtype="bf16")),
        (ValueError, "positive", lambda: offloaded(net(), max_grad_norm=0)),
        (ValueError, "needs an optimizer", lambda: offloaded(net(), None, max_grad_norm=1)),
        (
            SnugfitError,
            "host_budget '1,500 MB' is ambiguous",
            lambda: offloaded(net(), host_budget="1,500 MB"),
        ),
        (SnugfitError, "example call fails.*tokens", lambda: offloaded(net(), args=())),
        (SnugfitError, "meta", lambda: offloaded(net(), device="meta")),
        (SnugfitError, "share memory", lambda: offloaded(sharing(nn.Parameter))),
        (SnugfitError, "share memory", lambda: offloaded(sharing(torch.detach))),
        (SnugfitError, "no parameters", lambda: offloaded(nn.ReLU(), None)),
        (SnugfitError, "no shape yet", lambda: offloaded(nn.LazyLinear(3))),
    ],
)
def test_bad_input_is_named(error, message, action):
    with pytest.raises(error, match=message):
        action()


def test_calls_that_wait_for_one_backward_pass_share_the_budget():
    model = net()
    with snugfit.watch(budget := 1_600_000):
        model, _ = offloaded(model, sgd, tokens(rows=8), device_budget=budget)
        before = model.offload_plan.host_bytes
        for _ in range(2):
            sum(model(tokens(each, rows=8)) for each in range(3)).backward()
    assert model.offload_plan.host_bytes > before
