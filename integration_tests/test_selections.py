"""Lengths that depend on data stay in the graph, with an upper bound."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit
from data_dependent import BUDGET, Around, outcome
from snugfit._plan.backoff import Backoff


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in "123"
        )

    def forward(self, y, x):
        choice, result = (x[:, :3] + y[:, :3].round()).argmax(-1), torch.zeros_like(y)
        for at, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == at)
            if len(rows):
                result.index_add_(0, rows, expert(y[rows]))
        return result


def assigned(y, x):
    kept, y = x[:, 0] > 0, y.clone()
    y[kept] = y[kept].sin() * 2
    return y


def grouped(y, x):
    values, places, counts = torch.unique(x[:, 0].mul(9).round(), return_inverse=True, return_counts=True)
    return y.new_zeros(len(values), 32).index_add(0, places, y) / counts[:, None] + values[:, None]


SELECTIONS = {
    "a boolean index": lambda y, x: y[x[:, 0] > 0],
    "two by equal masks": lambda y, x: y[x[:, 0] > 0] * x[x[:, 0] > 0],
    "a mask of two dimensions": lambda y, x: y[:4000].view(8, 500, 32)[x[:4000, 0].view(8, 500) > 0.5],
    "nonzero": lambda y, x: y[(x[:, 0] > 0).nonzero()[:, 0]],
    "masked_select": lambda y, x: y.masked_select(x[:, :1] > 0).view(-1, 32),
    "a selection of a selection": lambda y, x: y[x[:, 0] > 0][x[x[:, 0] > 0][:, 1] > 0],
    "an assignment": assigned,
    "unique": grouped,
    "unique_consecutive": lambda y, x: y * x[:, 0].sign().unique_consecutive().mean(),
    "a count that Python divides by": lambda y, x: y / len(y[x[:, 0] > 0]),
    "experts in a loop": Experts,
}


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize(
    ("name", "trains"),
    [
        *((name, False) for name in SELECTIONS),
        *(
            pytest.param(name, True, marks=[pytest.mark.slow] * (at > 0))
            for at, name in enumerate(SELECTIONS)
        ),
    ],
)
def test_a_selection_stays_in_a_verified_plan(name, trains, device, in_parts):
    middle = SELECTIONS[name]
    model = Around(middle() if isinstance(middle, type) else middle).to(device)
    function = (lambda x: model(x).square().mean()) if trains else model
    budget = BUDGET * (1 + trains) if device == "cpu" else int(BUDGET * (4 if trains else 1.5))
    fitted = snugfit.fit(function, budget)
    with torch.set_grad_enabled(trains):
        plan = fitted.plan(torch.randn(4001, 32, device=device))
        assert plan.verified and "for start" in plan.code
        for shift in (0, 5, -1.5):  # Half of the rows, all of them, and a few.
            x = torch.randn(4001, 32, device=device) + shift
            if name == "unique_consecutive":
                x[::9] *= -1
            expected, _ = outcome(function, model, x, device)
            found, peak = outcome(fitted, model, x, device)
            assert_close(found, expected, atol=1e-4, rtol=1e-4)
            assert peak <= plan.peak_bytes <= budget
    assert not in_parts


def in_windows(y, x):
    """Python takes sizes from selections, as vision-language models do, but no data goes into them."""
    places = F.pad(torch.arange(4001, device=y.device).view(1, -1), (0, 95), value=-1).view(4, -1).T.flatten()
    ends = torch.tensor([0, 1000, 1000, 4001], device=y.device).unique_consecutive()
    return torch.cat([each - each.mean(0) for each in y[places[places >= 0]].split(ends.diff().tolist())])


def written_first(y, x):
    kept = torch.zeros(4001, dtype=torch.bool, device=y.device)
    kept[:] = x[:, 0] > 0
    return y[kept]


CONSTANT_SELECTIONS = {
    "windows": in_windows,
    "one row": lambda y, x: y * y[:3][torch.tensor([False, True, False], device=y.device)],
    "no row": lambda y, x: y + y[:2][torch.zeros(2, dtype=torch.bool, device=y.device)].sum(),
    "nonzero": lambda y, x: y[torch.arange(4001, device=y.device).remainder(3).nonzero()[:, 0]],
    "repeats": lambda y, x: y[:2].repeat_interleave(torch.tensor([1500, 2501], device=y.device), 0) * y,
    "a constant that data is written into": written_first,
}


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize("name", CONSTANT_SELECTIONS)
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_selection_by_constants_is_verified_from_the_first_call(name, trains, device, in_parts):
    model = Around(CONSTANT_SELECTIONS[name]).to(device)
    function = (lambda x: model(x).square().mean()) if trains else model
    budget = BUDGET * (1 + trains) if device == "cpu" else int(BUDGET * (4 if trains else 1.5))
    fitted = snugfit.fit(function, budget)
    with torch.set_grad_enabled(trains):
        for x in torch.randn(2, 4001, 32, device=device):
            expected, _ = outcome(function, model, x, device)
            found, peak = outcome(fitted, model, x, device)
            assert_close(found, expected, atol=1e-4, rtol=1e-4)
            assert peak <= budget
    assert not in_parts


def checked_at_lengths(model, lengths):
    """Returns the fitted model and its last input."""
    fitted = snugfit.fit(model, BUDGET)
    for rows in lengths:
        x = torch.randn(rows, 32)
        with snugfit.watch(BUDGET):
            found = fitted(x)
        assert_close(found, model(x), atol=1e-4, rtol=1e-4)
    return fitted, x


@torch.no_grad()
def test_a_selection_by_position_has_one_plan_for_every_size(asked, in_parts):
    model = Around(lambda y, x: y[torch.arange(len(y)) % 3 > 0])
    checked_at_lengths(model, (4001, 3900, 3807, 3950, 3700))
    assert (asked.captures, in_parts) == (2, [])


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("trains", [False, True])
def test_a_selection_of_one_row_or_none_starts_again_with_the_same_random_numbers(trains, in_parts):
    model = Around(lambda y, x: F.dropout(y, 0.5)[x[:, 0] > 0] * x.new_ones(1, 32).add_(y[:1]))
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: module.calls.add_(1) is None or None)
    fitted = snugfit.fit(model, 4 * BUDGET if trains else BUDGET)
    for count in (2000, 1, 3000, 0, 2):
        x, found = torch.randn(4001, 32), []
        x[:, 0] = torch.arange(4001).lt(count).float() - 0.5
        for each in (model, fitted):
            torch.manual_seed(count)
            with torch.set_grad_enabled(trains):
                found.append((each(x), torch.rand(2)))
        assert_close(*found, atol=1e-4, rtol=1e-4)
    assert len(in_parts) == 2 and model.calls == 10


@torch.no_grad()
def test_the_length_and_the_count_may_both_change(in_parts, plugin):
    model = Around(SELECTIONS["a boolean index"])
    fitted, x = checked_at_lengths(model, (4001, 3500, 3777, 4100, 2999))
    assert "x_dim0 = " in repr(fitted.plan(x)) and not in_parts


def test_a_selection_keeps_a_whole_plan_when_plans_for_ranges_have_been_given_up(monkeypatch):
    monkeypatch.setattr("snugfit._plan.range_choice.Backoff", lambda: Backoff(free_tries=0))
    layers = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 8))

    def selected(x):
        return layers(x[x[:, 0] > -1]).sum(0)

    x = torch.randn(997, 8)
    with torch.no_grad(), warnings.catch_warnings(action="error"), snugfit.watch("1MiB"):
        found = snugfit.fit(selected, "1MiB")(x)
    torch.testing.assert_close(found, selected(x))
