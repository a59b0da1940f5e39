"""A very long graph is planned by its modules, and a module that is called again is traced once."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from fitted_checks import check, measured
from snugfit_fx_tracing._record import folding, recorder

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
SETTINGS = {"scale": 1.0}


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(folding, "LONGEST_FLAT", 100)
    monkeypatch.setattr(folding, "_SHORTEST_FOLDED", 10)


class Block(nn.Module):
    """With a chunk loop of its own."""

    def __init__(self, more):
        super().__init__()
        self.up, self.down, self.more, self.factor = nn.Linear(4, 256), nn.Linear(256, 4), more, 1.0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, options):
        result = torch.empty_like(x)
        for start in range(0, len(x), 2000):
            result[start : start + 2000] = self.down(self.up(x[start : start + 2000]).tanh())
        return {"x": self.more(self, x + result * self.factor * SETTINGS["scale"] * options["gain"])}


class Trunk(nn.Module):
    def __init__(self, more=lambda block, x: x, between=lambda trunk, options: None, rounds=4):
        super().__init__()
        self.blocks, self.between, self.rounds = nn.ModuleList(Block(more) for _ in range(5)), between, rounds

    def forward(self, x):
        options = {"gain": 0.5}
        for _ in range(self.rounds):
            for block in self.blocks:
                x = block(x, options)["x"]
            self.between(self, options)
        return x


def rows(device="cpu"):
    return torch.randn(6001, 4, dtype=torch.float64, device=device)


def test_a_graph_past_the_limit_is_planned_and_each_block_traced_about_once(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_NODES", 400)
    trunk, entered, fold = Trunk(rounds=12).double(), [], folding.Folder._fold
    monkeypatch.setattr(folding.Folder, "_fold", lambda *args: entered.append(1) or fold(*args))
    fitted = check(trunk, [x := rows()])
    assert len(entered) == len(trunk.blocks) + 1
    with torch.no_grad():
        plan = fitted.plan(x)
        assert plan.code.count("def body_") == 1
        assert measured(trunk, [x], ())[1] <= plan.eager_peak_bytes < 1.25 * measured(trunk, [x], ())[1]


def test_the_minimum_is_a_budget_that_works():
    trunk, x = Trunk().double(), rows()[:301]
    with pytest.raises(snugfit.BudgetError) as refusal:
        measured(snugfit.fit(trunk, 1000), [x], ())
    least = refusal.value.minimum_bytes
    fitted = snugfit.fit(trunk, least)
    assert measured(fitted, [x], ())[1] <= least
    assert "def body_" in torch.no_grad()(fitted.plan)(x).code


def test_on_each_device(device):
    trunk = Trunk().double().to(device)
    check(trunk, [rows(device)], share=0.8 if device == "cuda" else 0.25)


def counting(block, x):
    block.factor += 0.25
    return x


def resetting(trunk, options):
    SETTINGS["scale"] = SETTINGS["scale"] % 4 + 1


CHANGES = {
    "an attribute, by the trunk": {"between": lambda trunk, _: counting(trunk.blocks[2], None)},
    "an attribute, by the block": {"more": counting},
    "a global": {"between": resetting},
    "an argument": {"between": lambda _, options: options.update(gain=options["gain"] / 2)},
    "a weight's values": {"between": lambda trunk, _: trunk.blocks[1].up.bias.add_(1)},
    "another weight": {"between": lambda trunk, _: trunk.blocks.append(trunk.blocks.pop(0))},
    "a buffer": {"more": lambda block, x: x + block.total.add_(x.mean(0))},
    "torch's random numbers": {"more": lambda block, x: x + torch.rand_like(x)},
    "Python's random numbers": {"more": lambda block, x: x * random.random()},
    "a tensor that is kept": {"more": lambda block, x: setattr(block, "last", x.sin()) or x},
    "a view": {"more": lambda block, x: torch.cat([x, x], 1)[:, :4]},
}


LONGEST = {"Python's random numbers", "a view", "a tensor that is kept", "a global"}
LONGEST |= {"an argument", "an attribute, by the block", "a buffer"}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in LONGEST)) for x in CHANGES]
)
def test_what_changes_between_two_calls_of_a_module_is_seen(name, monkeypatch):
    def run(wrap):
        torch.manual_seed(0)
        random.seed(0)
        monkeypatch.setitem(SETTINGS, "scale", 1.0)
        trunk = Trunk(**CHANGES[name]).double()
        result, peak = measured(wrap(trunk), [rows()], ())
        return (result[0], trunk.state_dict(), [getattr(each, "last", 0) for each in trunk.blocks]), peak

    found, peak = run(lambda trunk: snugfit.fit(trunk, "3MiB"))
    assert_close(found, run(lambda trunk: trunk)[0])
    assert peak <= 3 << 20


@pytest.mark.slow
def test_a_last_round_with_gradients_is_still_fitted():
    trunk = Trunk(rounds=1).double()
    check(lambda x: trunk(torch.no_grad()(lambda: trunk(trunk(x)))()), [rows()], trunk.parameters())
