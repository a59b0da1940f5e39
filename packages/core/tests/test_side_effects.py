"""Planning changes nothing, and a call's side effects happen once, with real tensors."""

import copy
import gc
import weakref
from functools import lru_cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.usefixtures("inference")
budgets = pytest.mark.parametrize("budget", ["1MiB", "1GiB"], ids=["binds", "fits"])


class Stateful(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.norm = inner, nn.BatchNorm1d(8)
        self.calls, self.table = 0, None

    def forward(self, x, cache):
        self.calls += 1
        if self.table is None:
            self.table = torch.arange(8.0, device=x.device)
        print("call", self.calls)
        x.mul_(0.5)
        y = self.norm(self.inner(x)) + self.table + torch.rand(8, device=x.device)
        cache["rows"] = torch.cat([cache["rows"], y[:1]])
        cache["lengths"].append(len(cache["rows"]))
        return y


def settings():
    flags = (torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), gc.isenabled(), print, open)
    return *flags, torch.get_rng_state().tolist(), nn.Module._call_impl, torch.get_num_threads()


@pytest.mark.parametrize(
    "ask", [lambda m, *a: snugfit.fit(m, "1MiB").plan(*a), lambda m, *a: snugfit.estimate(m, a)]
)
def test_planning_changes_nothing(wide, ask, capsys):
    model, x = Stateful(wide), torch.randn(1009, 8)
    cache = {"rows": (rows := torch.zeros(2, 8)), "lengths": []}
    state, given, before = copy.deepcopy(model.state_dict()), x.clone(), settings()
    with snugfit.watch("64KiB"):
        assert ask(model, x, cache).peak_bytes > 64 << 10
    assert settings() == before
    assert_close((model.state_dict(), x), (state, given), atol=0, rtol=0)
    assert (model.calls, model.table, cache["lengths"], capsys.readouterr().out) == (0, None, [], "")
    assert cache["rows"] is rows


@budgets
def test_side_effects_are_those_of_the_plain_model(wide, budget, capsys, device):
    plain, outcomes = Stateful(wide).to(device), []
    for model in (snugfit.fit(copy.deepcopy(plain), budget), plain):
        torch.manual_seed(1)
        x, cache = (
            torch.randn(1009, 8, device=device),
            {"rows": torch.zeros(2, 8, device=device), "lengths": []},
        )
        results = [model(x, cache) for _ in range(3)]
        assert capsys.readouterr().out == "call 1\ncall 2\ncall 3\n"
        assert type(model.table) is type(cache["rows"]) is torch.Tensor
        outcomes.append((results, x, cache, model.calls, model.table, model.state_dict(), torch.rand(3)))
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@budgets
def test_a_forward_hook_collects_one_real_tensor_a_call(wide, budget):
    seen, inputs = [], [torch.randn(1009, 8) for _ in range(3)]
    expected = [wide(x) for x in inputs]
    wide.down.register_forward_hook(lambda module, args, out: seen.append(out.detach()))
    fitted = snugfit.fit(wide, budget)
    for x in inputs:
        fitted(x)
    assert {type(each) for each in seen} == {torch.Tensor}
    assert_close(seen, expected)


def test_a_memoised_helper_keeps_a_real_tensor(wide):
    ramp = lru_cache(lambda rows: torch.arange(rows)[:, None] / rows)
    fitted, x = snugfit.fit(lambda x: wide(x) + ramp(len(x)), "1MiB"), torch.randn(1009, 8)
    for _ in range(2):
        assert_close(fitted(x), wide(x) + torch.arange(1009)[:, None] / 1009)
    assert type(ramp(1009)) is torch.Tensor


def test_results_share_nothing_between_calls(wide):
    def model(x):
        return {"y": wide(x), "notes": [], "constant": torch.tensor([1.0, 2.0])}

    fitted, x = snugfit.fit(model, "1MiB"), torch.randn(1009, 8)
    first = fitted(x)
    first["notes"].append(1)
    first["constant"].zero_()
    first["y"].zero_()
    assert_close(fitted(x), model(x))


@budgets
def test_no_input_result_or_replaced_weight_is_kept_alive(wide, budget):
    fitted, x = snugfit.fit(wide, budget), torch.randn(1009, 8)
    references = [weakref.ref(each) for each in (x, fitted(x), wide.up.weight)]
    wide.up.weight = nn.Parameter(torch.randn(512, 8))
    del x
    assert [each() for each in references] == [None] * 3


def test_a_call_that_fits_runs_the_original_bit_for_bit(wide, asked, device):
    wide, x = wide.to(device), torch.randn(1009, 8, device=device)
    fitted = snugfit.fit(wide)
    assert torch.equal(fitted(x), wide(x))
    with torch.enable_grad():
        gradients = [torch.autograd.grad(m(x).square().sum(), wide.up.weight) for m in (fitted, wide)]
    assert_close(*gradients, atol=0, rtol=0)
    assert not asked.fits
    assert "runs as it is" in repr(fitted.plan(x))
