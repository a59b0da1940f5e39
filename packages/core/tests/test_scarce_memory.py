"""What "auto" does in training as memory runs short, and which budgets are not refused."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit._errors import SnugfitWarning
from snugfit._hardware.settings import Settings
from snugfit._plan import budgets

from .test_changing_calls import Scarce

MIB = 1 << 20


def set_free(monkeypatch, size):
    monkeypatch.setattr("snugfit._hardware.devices.free_host_bytes", lambda: size)
    monkeypatch.setattr("snugfit._plan.choice._RECENT_SECONDS", 0)


def test_a_training_forward_plans_again_and_takes_back_what_it_did():
    torch.manual_seed(0)
    layers = nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)
    model, x = nn.Sequential(*layers), torch.randn(1009, 8)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    with Scarce(MIB) as scarce:
        got = snugfit.fit(model)(x)
        got.square().sum().backward()
    after = torch.rand(3)
    torch.manual_seed(1)
    (expected := plain(x)).square().sum().backward()
    assert scarce.refusals and torch.equal(after, torch.rand(3))
    assert_close([got, model.state_dict()], [expected, plain.state_dict()])
    assert_close(*([each.grad for each in m.parameters()] for m in (model, plain)), rtol=1e-3, atol=1e-3)


class Heavy(nn.Sequential):
    """Its weights take 4 MiB, and a step on 2,003 rows takes 28."""

    def __init__(self):
        super().__init__(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 512))

    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_auto_leaves_room_for_the_optimizers_state_and_plans_once(monkeypatch, asked, set_to_none):
    model, x, free = Heavy(), torch.randn(2003, 512), 24 * MIB
    fitted, optimizer = snugfit.fit(model), torch.optim.AdamW(model.parameters())
    weights = sum(each.nbytes for each in model.parameters())
    for step in range(3):
        held = weights * (3 - set_to_none) * bool(step)
        set_free(monkeypatch, free - held - 200_000 * step)  # Libraries take a little as they go.
        with snugfit.watch(free - max(held, 2 * weights)):
            fitted(x).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    assert len(asked.fits) == 2 - set_to_none  # Adding to gradients is another graph.


def test_an_optimizer_with_no_state_gets_that_room_back(monkeypatch):
    model, x = Heavy(), torch.randn(2003, 512)
    fitted = snugfit.fit(model)
    set_free(monkeypatch, int(fitted.plan(x).eager_peak_bytes / budgets.USABLE) + MIB)
    assert "as it is" not in fitted.plan(x).code
    fitted(x).backward()
    model.zero_grad()
    assert "as it is" in fitted.plan(x).code


def test_auto_refuses_only_what_does_not_fit_in_all_that_is_free(monkeypatch):
    model, x = Heavy(), torch.randn(2003, 512)
    least = snugfit.fit(model, "min").plan(x).peak_bytes
    set_free(monkeypatch, int(1.05 * least))
    with snugfit.watch(int(1.05 * least)):
        snugfit.fit(model)(x).backward()
    model.zero_grad()
    set_free(monkeypatch, int(0.9 * least))
    with pytest.raises(snugfit.BudgetError, match="that is free"):
        snugfit.fit(model)(x)


def test_a_budget_in_doubt_runs_as_it_is_and_says_so():
    """How many elements a mask picks depends on its values."""

    def assign(x, mask, values):
        x[mask] = values
        return x

    x, mask, values = torch.zeros(300, 300), torch.eye(300, dtype=torch.bool), torch.ones(300)
    fitted = snugfit.fit(assign, 100_000)
    with pytest.warns(SnugfitWarning, match="needs between"), snugfit.watch(100_000):
        assert fitted(x, mask, values).sum() == 300
    with pytest.warns(SnugfitWarning):
        assert not snugfit.fit(assign, 100_000).plan(x, mask, values).verified


def test_a_refusal_names_where_a_tensor_is_kept():
    class Block:
        def build(self, a, b):
            self.pyramid = [a @ b.T]

    class Flow(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.history, self.keeps = Block(), [], True

        def forward(self, a, b):
            self.block.build(a, b)
            self.history.append(a @ b[:300].T)
            result = self.block.pyramid[0].tanh().amax(-1)
            if not self.keeps:
                self.block.pyramid = self.history = []
            return result

    model, (a, b) = Flow(), torch.randn(2, 1024, 16)
    with pytest.raises(snugfit.BudgetError, match=r"keeps 4 MiB in 'block.pyramid', 1.18 MiB in 'history'"):
        snugfit.fit(model, "2MiB")(a, b)
    model.keeps, model.history = False, []
    with snugfit.watch("2MiB"):
        snugfit.fit(model, "2MiB")(a, b)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cudnn, "deterministic", True),
        (torch.backends.cudnn, "enabled", False),
        (torch.backends.mkldnn, "enabled", False),
    ],
)
def test_a_setting_that_changes_workspaces_is_traced_anew(wide, asked, monkeypatch, owner, name, value):
    fitted, x, before = snugfit.fit(wide, "1GiB"), torch.randn(7, 8), Settings.now()
    fitted(x), fitted(x)
    monkeypatch.setattr(owner, name, value)
    fitted(x)
    assert Settings.now() != before and asked.captures == 2
