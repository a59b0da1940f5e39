"""A user with a tight budget is told what blocks the loops, and where the call begins to be slow."""

import pickle
import re
import warnings

import pytest
import torch
from torch import nn

import snugfit


def advised(text):
    return int(re.search(r"quarter more time is .*? \(([\d,]+) bytes\)", str(text))[1].replace(",", ""))


def refusal(function, *inputs):
    with pytest.raises(snugfit.BudgetError) as caught:
        snugfit.fit(function, 1000).plan(*inputs)
    return caught.value


@pytest.fixture(params=[False, True], ids=["inference", "training"])
def job(request):
    layer, x = nn.TransformerEncoderLayer(32, 2, 4096, 0.0, "gelu"), torch.randn(509, 1, 32)
    with torch.set_grad_enabled(request.param):
        yield lambda x: layer(x).square().mean(), x


def test_the_advised_budget_is_where_the_time_rises_by_a_quarter(job):
    function, x = job
    error, plain = refusal(function, x), snugfit.fit(function, "1GiB").plan(x)
    budget = advised(error)
    assert error.minimum_bytes < budget < plain.peak_bytes / 2
    plan = snugfit.fit(function, budget).plan(x)
    assert plan.seconds <= 1.27 * plain.seconds and advised(plan) == budget
    assert snugfit.fit(function, max(budget * 0.9, error.minimum_bytes)).plan(x).seconds > 1.2 * plain.seconds
    assert repr(pickle.loads(pickle.dumps(plan))) == repr(plan)


@torch.no_grad()
def test_a_very_slow_plan_warns_once(monkeypatch):
    monkeypatch.setattr("snugfit._plan.advice.CLIFF", 3.0)
    model, x = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1)), torch.randn(1009, 8)
    error = refusal(model, x)
    fitted = snugfit.fit(model, error.minimum_bytes)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted(x), fitted(x), snugfit.fit(model, advised(error))(x)
    (message,) = (str(each.message) for each in caught)
    assert "times as long" in message and advised(message) == advised(error)


BLOCKED = {
    "aten.linalg_matrix_exp.default, .*: it has no axis rule": lambda x: torch.linalg.matrix_exp(
        x @ x.T
    ).sum(),
    "aten.rand_like.default, .*: it draws random numbers": lambda x: (
        torch.rand_like(x @ x.T).mul(x[:, :1]).sum()
    ),
    "aten.linalg_cholesky_ex.default, .*: it needs all": lambda x: torch.linalg.cholesky_ex(x @ x.T).L.sum(),
    "aten.view.dtype, .*: it has no axis rule": lambda x: (x @ x.T).view(torch.int32).amax(),
}


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("cause", BLOCKED)
def test_a_refusal_names_what_blocks_a_loop(cause):
    assert re.search(f"No loop can cross {cause}", str(refusal(BLOCKED[cause], torch.randn(301, 2))))


def test_a_large_result_blames_no_operator():
    assert "No loop" not in str(refusal(lambda x: (x + 1, torch.rand(301, 301)), torch.randn(301, 2)))
