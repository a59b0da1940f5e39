"""`compile=True`: Inductor's code gives the same results, and what it allocates is in the plan."""

import pytest
import torch
import torch.nn.functional as F

import snugfit
from snugfit_autochunk._compile import dynamic, piece

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


def block(device, width=64):
    up, down = torch.randn(8 * width, width, device=device), torch.randn(width, 8 * width, device=device)
    return lambda x: (x + F.linear(F.gelu(F.linear(F.layer_norm(x, [width]), up) / 8), down) / 20).tanh()


@torch.no_grad()
def test_a_loop_with_a_short_last_piece_is_compiled_and_holds_the_budget(device):
    model, x = block(device), torch.randn(1009, 64, device=device)
    original, state = x.clone(), torch.get_rng_state()
    fitted = snugfit.fit(model, "900KiB", compile=True)
    with snugfit.watch("900KiB", device=device) as usage:  # Compiling is inside.
        result = fitted(x)
    plan = fitted.plan(x)
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    assert usage.peak_bytes <= plan.peak_bytes <= 1.1 * usage.peak_bytes
    assert "for start in" in plan.code and "compiled" in plan.code and "aten.gelu" not in plan.code
    assert torch.equal(x, original) and torch.equal(state, torch.get_rng_state())
    with torch.profiler.profile() as profile:
        fitted(x)
    assert "aten::gelu_" not in {event.name for event in profile.events()}


@torch.no_grad()
def test_code_that_would_break_the_budget_is_not_used(monkeypatch):
    source = "def call(args):\n    big = empty_strided_cpu((10**6,), (1,), torch.float32)\n    return (big,)"
    monkeypatch.setattr(piece, "inductor", lambda *_: (None, [source]))
    monkeypatch.setattr(piece, "_variants", type(piece._variants)())
    model, x = block("cpu"), torch.randn(1009, 64)
    with snugfit.watch("900KiB", device="cpu"):
        result = snugfit.fit(model, "900KiB", compile=True)(x)
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_compiler_that_fails_is_reported_and_the_plan_still_runs(monkeypatch):
    def broken(*_):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(piece, "inductor", broken)
    monkeypatch.setattr(piece, "_variants", type(piece._variants)())
    model, x = block("cpu"), torch.randn(1009, 64)
    with pytest.warns(UserWarning, match="uncompiled: OSError: no C"), snugfit.watch("900KiB", device="cpu"):
        result = snugfit.fit(model, "900KiB", compile=True)(x)
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_missing_compiler_is_reported_once_and_not_asked_again(monkeypatch):
    def broken(*_):
        asked.append(True)
        raise OSError("no C++ compiler")

    asked = []
    monkeypatch.setattr(piece, "inductor", broken)
    monkeypatch.setattr(piece, "_variants", type(piece._variants)())
    with pytest.warns(UserWarning, match="Plans run uncompiled") as caught:
        for rows in (1009, 1201):
            snugfit.fit(block("cpu"), "900KiB", compile=True)(torch.randn(rows, 64))
    assert len(caught) == 1 and len(asked) == 2  # The first piece, and the simplest.


def test_one_fault_in_many_pieces_is_reported_once(monkeypatch):
    monkeypatch.setattr(piece, "inductor", lambda *_: None)  # The simplest piece does compile.
    monkeypatch.setattr(piece, "_variants", type(piece._variants)())
    with pytest.warns(UserWarning, match="A part of the plan runs uncompiled") as caught:
        for cause in ("no kernel for 1009 rows", "no kernel for 17 rows", "another"):
            piece.report_failure(RuntimeError(cause), torch.device("cpu"))
    assert len(caught) == 2


@torch.no_grad()
def test_random_draws_and_writes_to_inputs_stay_as_in_eager(device):
    def model(x, total):
        noisy = F.dropout((x * 2).sin(), 0.5)
        total += noisy.sum(0)
        return noisy

    results = []
    for way in (model, snugfit.fit(model, "1GiB", compile=True)):
        torch.manual_seed(0)
        x, total = torch.randn(37, 5, device=device), torch.ones(5, device=device)
        results.append((way(x, total), total))
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_a_cast_that_rounds_is_not_compiled_away(device):
    def remainder(x):
        return x - x.bfloat16() + (x - (x.half() * 1).float())

    x = torch.randn(37, 5, device=device)
    found = snugfit.fit(remainder, "1GiB", compile=True)(x)
    torch.testing.assert_close(found, remainder(x), rtol=0, atol=1e-7)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_later_sizes_run_compiled_with_no_more_compiling(device, trains, monkeypatch):
    model, compiled, inductor = block(device), [], dynamic.inductor
    monkeypatch.setattr(dynamic, "inductor", lambda *args: compiled.append(1) or inductor(*args))
    budget, counts = "3MiB" if device == "cpu" else "6MiB", []
    fitted = snugfit.fit(model, budget, compile=True)
    for rows in (2009, 1900, 2200, 1025, 1700):
        x = torch.randn(rows, 64, device=device, requires_grad=trains)
        with snugfit.watch(budget, device=device):
            result = fitted(x)
            found = torch.autograd.grad(result.sum(), x) if trains else ()
        expected = torch.autograd.grad(model(x).sum(), x) if trains else ()
        torch.testing.assert_close((result, found), (model(x), expected), rtol=1e-4, atol=1e-4)
        counts.append(len(compiled))
    assert counts[-1] == counts[1] > 0
    fitted(x[:1501])  # Pricing a new size runs operators on the meta device.
    with torch.profiler.profile() as profile:
        fitted(x[:1501])
    assert not any("gelu" in event.name and "aten::" in event.name for event in profile.events())
