"""A `device_budget` and a call with a gap: it starts again offloaded, or is refused and taken back."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit import BudgetError
from snugfit.internal.text import SnugfitWarning
from snugfit_fx_tracing import LazyInitContext
from whole_device import CLOSE, adamw, is_plain


class PastAGap(nn.Module):
    """It changes state of each kind and reads a value in NumPy. Only then does it need much memory."""

    def __init__(self, before_gap=lambda: None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
        self.norm, self.calls, self.before_gap = nn.BatchNorm1d(128), 0, before_gap
        self.register_buffer("sums", torch.zeros(2, 128))

    def forward(self, x, copies, log):
        self.calls += 1
        log.append(random.random())
        self.sums[1].add_(x.sum(0))
        x = self.layers(self.norm(x + torch.rand_like(x)))
        self.before_gap()
        x = x * float(x.detach().float().cpu().numpy().std())
        return x.repeat(copies, 1).flatten().sort().values.sin().mean()


GAP_BUDGET, MANY_COPIES = 9_000_000, 280
GAP_BUDGETS = {"cpu": GAP_BUDGET, "cuda": 31_500_000}  # CUDA's sort takes far more workspace.


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("copies", [[MANY_COPIES, 1], [1, MANY_COPIES, 1]], ids=["first", "later"])
def test_a_part_that_does_not_fit_drives_plain_state_to_the_host(copies, device):
    def trained(model, optimizer):
        torch.manual_seed(1), random.seed(1)
        log, losses, kinds = [], [], []
        for count in copies:
            (loss := model(torch.randn(8, 128, device=device), count, log)).backward()
            optimizer.step(), optimizer.zero_grad()
            losses.append(loss.item()), kinds.append(is_plain(model))
        return (losses, log, model.calls), kinds

    model, plain = PastAGap(), PastAGap().to(device)
    budget = GAP_BUDGETS[device]
    with snugfit.watch(budget, device=device), pytest.warns(SnugfitWarning, match="starts again"):
        fitted = snugfit.fit(model, device_budget=budget, optimizer=(optimizer := adamw(model)))
        found, kinds = trained(fitted, optimizer)
    assert kinds == [True] * copies.index(MANY_COPIES) + [False] * 2
    assert_close(found, trained(plain, adamw(plain))[0], **CLOSE)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.filterwarnings("ignore:The budget is unverified", "ignore:The call starts again")
@pytest.mark.parametrize("earlier", [0, 1], ids=["first", "later"])
def test_a_part_that_fits_nowhere_leaves_the_model_and_the_optimizer_as_they_were(earlier, device):
    def step(model, optimizer, seed):
        torch.manual_seed(seed)
        model(x, 1, []).backward()
        optimizer.step(), optimizer.zero_grad()

    model, plain, x = PastAGap(), PastAGap().to(device), torch.randn(8, 128, device=device)
    fitted = snugfit.fit(model, device_budget=GAP_BUDGETS[device], optimizer=(optimizer := adamw(model)))
    ways = (fitted, optimizer), (plain, adamw(plain))
    for way in ways * earlier:
        step(*way, seed=1)
    with pytest.raises(BudgetError, match="even with all the state on the host"):
        fitted(x, 10 * MANY_COPIES, log := [])
    assert is_plain(model) and type(optimizer) is torch.optim.AdamW and (log, model.calls) == ([], earlier)
    assert {each.device.type for each in model.parameters()} == {device if earlier else "cpu"}
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    for way in ways:
        step(*way, seed=2)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("trains", [True, False], ids=["masters", "frozen"])
def test_a_refused_first_call_gives_back_exact_weights_or_says_why_not(trains):
    model = PastAGap()
    before, optimizer = copy.deepcopy(model.state_dict()), adamw(model) if trains else None
    fitted = snugfit.fit(model, device_budget=GAP_BUDGET, optimizer=optimizer, dtype=torch.bfloat16)
    with pytest.raises(BudgetError, match=None if trains else "stays offloaded, as its frozen tensors"):
        fitted(torch.randn(8, 128), 40 * MANY_COPIES, [])
    assert is_plain(model) == trains
    if trains:
        assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_a_lazy_model_in_a_list_starts_again_inside_its_loss():
    with LazyInitContext():
        lazy = PastAGap()
    members = [lazy, lambda x: model(x, MANY_COPIES, []).exp()]
    model, loss_of = snugfit.fit(members, device_budget=GAP_BUDGET, optimizer=adamw(lazy), device="cpu")
    x = torch.randn(8, 128)
    with snugfit.watch(GAP_BUDGET), pytest.warns(SnugfitWarning, match="starts again"):
        loss_of(x).backward()
    assert not is_plain(lazy) and lazy.calls == 1


@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_a_call_that_cannot_be_taken_back_does_not_start_again(tmp_path):
    def write():
        with (tmp_path / "log").open("a") as file:
            file.write("once")

    model, arguments = PastAGap(write), (torch.randn(8, 128), MANY_COPIES, [])
    fitted = snugfit.fit(model, device_budget=GAP_BUDGET, optimizer=(optimizer := adamw(model)))
    with pytest.raises(BudgetError, match=r"a file is written\. Use snugfit\.offload"):
        fitted(*arguments)
    assert (tmp_path / "log").read_text() == "once"
    fitted, _ = snugfit.offload(model, optimizer, arguments, device_budget=GAP_BUDGET)
    with snugfit.watch(GAP_BUDGET):
        fitted(*arguments).backward()
