"""`snugfit.report`: what it says was done, its measured peak, and its counts of traces and plans."""

import copy
import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import snugfit
from snugfit._journal import peaks

pytestmark = pytest.mark.filterwarnings("ignore:The budget is unverified")
BUDGET = 1 << 20


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(8, 512), nn.Linear(512, 8), 1.0

    def forward(self, x, gate=None):
        y = self.down(self.up(x).tanh()) * self.scale
        return -y if gate is not None and gate.all() else y

    def twice(self, x):
        return self(self(x))

    def report(self):
        return "the model's own"


def text(fitted):
    return " ".join(str(snugfit.report(fitted)).split())


def rows(count=1009, device="cpu"):
    return torch.randn(count, 8, device=device)


def test_the_peak_of_a_call_is_what_a_watch_measures(device):
    fitted, x = snugfit.fit(Wide().to(device), BUDGET), rows(device=device)
    with torch.no_grad():
        fitted(x)
        with snugfit.watch(device=device) as outer:
            with snugfit.watch(device=device) as inner:
                fitted(x)
            torch.empty(5 * BUDGET, dtype=torch.uint8, device=device)
    found = snugfit.report(fitted)
    assert outer.peak_bytes == 5 * BUDGET or device == "cuda"
    assert inner.peak_bytes == found.peak_bytes or (device == "cuda" and inner.peak_bytes < found.peak_bytes)
    assert (found.calls, found.traces, found.plans, found.budget_bytes) == (2, 1, 1, BUDGET)
    assert found.verified and not found.parts and fitted.report() == "the model's own"
    assert "2 calls without gradients ran with a plan" in text(fitted) and "chunked loop" in text(fitted)


def test_the_peak_covers_the_backward_pass_and_can_be_read_inside_the_watch(device):
    model, x = nn.Linear(1024, 1024).to(device), torch.randn(2, 1024, device=device)
    fitted = snugfit.fit(model, "1GiB")
    gc.collect()  # On CUDA, freeing an older tensor lowers a watch's peak.
    with snugfit.watch(device=device) as usage:
        loss = fitted(x).sum()
        assert snugfit.report(fitted).peak_bytes is None
        assert "the backward pass was not measured" in text(fitted)
        loss.backward()
        found = snugfit.report(fitted)
    assert model.weight.nbytes < found.peak_bytes == usage.peak_bytes
    assert "1 call with gradients ran unchanged" in text(fitted) and "backward pass included" in text(fitted)


def test_a_peak_that_was_not_measured_is_unknown():
    fitted = snugfit.fit(Wide(), "1GiB")
    assert "No call has run yet" in text(fitted)
    with snugfit.watch(device="cpu"):
        loss = fitted(rows()).sum()
    loss.backward()
    with torch.no_grad():
        fitted(rows())
    assert snugfit.report(fitted).peak_bytes is None and "unknown" in snugfit.report(fitted)._repr_html_()
    assert "Peak: not measured" in text(fitted) and "snugfit.watch" in text(fitted)


def test_a_peak_over_the_budget_is_shown_as_it_is():
    fitted = snugfit.fit(Wide(), BUDGET)
    with snugfit.watch(device="cpu"):
        fitted(rows()).repeat(1, 64).square().sum().backward()
    assert snugfit.report(fitted).peak_bytes > 2 * BUDGET
    assert "over the budget of 1 MiB" in text(fitted) and "a loss outside the model" in text(fitted)
    assert "recomputes" in text(fitted)


def test_the_counters_of_cuda_are_only_read(monkeypatch):
    """Its allocator's peak is that of the process, so it is a call's only if it rose during the call."""
    now = {"current": 100, "peak": 500}
    stats = {"allocated_bytes": {"all": now}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)

    def measured(*later):
        found = peaks.Peaks()
        probe = peaks.Probe(peaks.window_on(torch.device("cuda", 0)), found, None, counts_all=False)
        result = torch.ones(1, requires_grad=True) * 2
        now["peak"] = later[0]
        probe.finish([result])
        now["peak"] = later[1]
        result.backward()
        return [each and each.peak_bytes for each in (found.whole, found.forward, found.bound)]

    assert measured(500, 500) == [None, None, 400]
    assert measured(500, 700) == [600, None, None]
    assert measured(800, 800) == [700, 700, None]
    assert measured(900, 300) == [None, 800, None]  # The user has reset it between the passes.


def test_the_users_own_peak_stays(device):
    if device != "cuda":
        pytest.skip("Only CUDA keeps a peak.")
    fitted, x = snugfit.fit(Wide().cuda(), BUDGET), rows(device=device)
    torch.empty(1 << 29, dtype=torch.uint8, device=device)
    before = torch.cuda.max_memory_allocated()
    fitted(x).sum().backward()
    assert torch.cuda.max_memory_allocated() == before and snugfit.report(fitted).peak_bytes is None
    assert "but at most" in text(fitted)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    fitted(x).sum().backward()
    assert snugfit.report(fitted).peak_bytes == torch.cuda.max_memory_allocated() - start


def _with_autocast(fitted):
    with torch.autocast("cpu"):
        fitted(rows(5), torch.ones(1))


CHANGES = {
    "a new size": lambda fitted: fitted(rows(1), torch.ones(1)),
    "a change of 'scale'": lambda fitted: setattr(fitted, "scale", 2.0),
    "a change of 'up.bias'": lambda fitted: fitted.up.bias.requires_grad_(False),
    "a change of 'down._forward_hooks'": lambda fitted: fitted.down.register_forward_hook(lambda *_: None),
    "a switch between train() and eval()": lambda fitted: fitted.eval(),
    "a change of autocast": _with_autocast,
    "a change of grad mode": lambda fitted: torch.enable_grad()(lambda: fitted(rows(5), torch.ones(1)))(),
    "a branch on a tensor that went another way": lambda fitted: fitted(rows(5), torch.zeros(1)),
    "other arguments": lambda fitted: fitted(rows(5)),
}


@pytest.mark.parametrize("cause", CHANGES)
@torch.no_grad()
def test_it_says_why_it_traced_again(cause, asked):
    fitted = snugfit.fit(Wide(), BUDGET)
    fitted(rows(5), torch.ones(1))
    CHANGES[cause](fitted)
    for _ in range(2):
        fitted(rows(5), torch.ones(1))
    assert snugfit.report(fitted).traces == asked.captures == 2
    assert f"Traced twice, for the first call; {cause}. Never planned." in text(fitted)


@torch.no_grad()
def test_a_graph_break_is_named_once_and_methods_are_told_apart():
    model = Wide()

    def through_numpy(x):
        return model(torch.from_numpy(model(x).numpy() * 2))

    fitted = snugfit.fit(through_numpy, BUDGET)
    with snugfit.watch(BUDGET, device="cpu"):
        fitted(rows())
    found = snugfit.report(fitted)
    assert not found.verified and 0 < found.peak_bytes <= BUDGET
    assert "ran in parts, because of a graph break: a tensor goes to NumPy" in text(fitted)
    assert text(fitted).count("test_report.py") == 1 and "2 of 2 parts had a plan" in text(fitted)
    fitted = snugfit.fit(model, BUDGET)
    fitted.twice(rows(5))
    assert "1 call of Wide.twice() without gradients" in text(fitted)


@torch.no_grad()
def test_a_call_with_no_budget_is_owned_up_to():
    fitted = snugfit.fit(Wide(), BUDGET)
    with pytest.warns(UserWarning, match="no budget"):
        torch.vmap(fitted)(rows(3))
    assert not snugfit.report(fitted).verified
    assert "with no budget, because it is inside a torch.func transform" in text(fitted)


@pytest.mark.parametrize(("budget", "state"), [(6 << 20, "is offloaded"), (1 << 28, "stays on the device")])
def test_a_whole_device_is_measured_with_its_optimizer(budget, state, device):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 256, device=device)

    def step():
        fitted(x).square().mean().backward()
        optimizer.step()

    with snugfit.watch(device=device) as usage:
        fitted = snugfit.fit(model, device_budget=budget, optimizer=optimizer)
        assert "No call has run yet" in text(fitted)
        step()
    if device == "cuda":  # Timing the link may have set a higher peak than the step's.
        with snugfit.watch(device=device):
            step()
        assert snugfit.report(fitted).peak_bytes >= torch.cuda.max_memory_allocated()
    found = snugfit.report(fitted)
    assert device == "cuda" or found.peak_bytes == pytest.approx(usage.peak_bytes, rel=0.02)
    assert found.budget_bytes == budget and state in text(fitted) and "optimizer state" in text(fitted)
    fitted.release_device()
    assert state.replace("is ", "was ").replace("stays", "stayed") in text(fitted)


@torch.no_grad()
def test_the_parts_of_another_object_are_found_whenever_they_are_fitted():
    trainer = SimpleNamespace(rows=list(range(10_000)), model=nn.ModuleDict({"plain": Wide()}))
    with pytest.raises(TypeError, match="holds no fitted part"):
        snugfit.report(trainer)
    trainer.model["encoder"] = encoder = snugfit.fit(Wide(), BUDGET)
    hidden, trainer.itself = snugfit.fit(Wide(), 2 * BUDGET), trainer
    trainer._step = partial(lambda x: hidden(x))
    with snugfit.watch(device="cpu"):
        encoder(rows(5))
        trainer._step(rows())
    found = snugfit.report(trainer)
    assert set(found.parts) == {"model.encoder", "Wide"} and (found.calls, found.plans) == (2, 1)
    assert (found.peak_bytes, found.budget_bytes) == (snugfit.report(hidden).peak_bytes, 2 * BUDGET)
    assert "model.encoder on cpu, budget 1 MiB" in text(trainer)


def test_a_plugins_object_has_a_report_before_any_part_is_fitted(plugin):
    class Trainer:
        def _snugfit_loss(self, x):
            return x.sum()

    class Plugin:
        @snugfit.plugin.hookimpl
        def snugfit_fit_object(self, target):
            return target if isinstance(target, Trainer) else None

    plugin(Plugin())
    trainer = snugfit.fit(Trainer())
    assert "No part of it has been fitted yet" in text(trainer) and snugfit.report(trainer).peak_bytes is None
    trainer.model, trainer.loss = snugfit.fit([Wide(), trainer._snugfit_loss], BUDGET)
    trainer.loss(trainer.model(rows(5)))
    assert list(snugfit.report(trainer).parts) == ["model"] and "1 call of the loss with" in text(trainer)


def test_a_report_keeps_nothing_alive_and_a_copy_starts_afresh():
    fitted, x = snugfit.fit(model := Wide(), BUDGET), rows()
    with snugfit.watch(device="cpu"):
        (result := fitted(x)).sum().backward()
    found, references = snugfit.report(fitted), list(map(weakref.ref, (x, result, model)))
    assert snugfit.report(copy.deepcopy(fitted)).calls == 0
    del x, result
    assert [each() for each in references[:2]] == [None, None]
    del fitted, model
    gc.collect()
    assert references[2]() is None and found.calls == 1


def test_steps_that_are_skipped_warn_once_at_the_users_line():
    model, x = nn.Linear(8, 8), torch.full((2, 8), torch.nan)
    fitted, optimizer = snugfit.offload(model, torch.optim.SGD(model.parameters()), x, dtype=torch.float16)
    with pytest.warns(UserWarning, match="A step was skipped.*bfloat16") as caught:
        for _ in range(20):  # The scale halves 16 times.
            fitted(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [each.filename for each in caught] == [__file__]
