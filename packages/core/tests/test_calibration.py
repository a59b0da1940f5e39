"""A card is timed once, within a budget, and its rates then price the plans."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import snugfit
from snugfit._estimate import Trace, example_call
from snugfit._hardware import calibration
from snugfit._hardware.cards import DEFAULT_CARD
from snugfit._hardware.rates import cuda_rates
from snugfit.internal.planning import plan_of

CUDA, MIB, SPECIFIED = torch.device("cuda", 0), 1 << 20, cuda_rates(DEFAULT_CARD)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("SNUGFIT_DISABLE_CACHE")
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "_known", {})


@pytest.fixture
def probes(monkeypatch):
    """A card whose attention has a tenth of the specified rate, and whose products nearly all of it."""

    def measured(device, rates):
        made.append(device)
        return {"half_flops": 0.9 * rates.half_flops, "fp32_attention_share": rates.fp32_attention_share / 10}

    made = []
    monkeypatch.setattr(calibration, "is_real", lambda device: device.type == "cuda")
    monkeypatch.setattr(calibration, "card_of", lambda device: DEFAULT_CARD)
    monkeypatch.setattr(calibration, "_measured", measured)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return made


def test_a_later_process_reads_the_rates_at_any_budget(probes):
    calibration.calibrate(CUDA, 64 * MIB)
    assert not probes and calibration.rates_of(CUDA) == SPECIFIED
    calibration.calibrate(CUDA, 1000 * MIB)
    rates = calibration.rates_of(CUDA)
    assert (rates.half_flops, rates.fp32_attention_share) == (SPECIFIED.half_flops, pytest.approx(0.06))
    calibration._known.clear()
    calibration.calibrate(CUDA, 1)
    assert len(probes) == 1 and calibration.rates_of(CUDA) == rates


def test_prices_follow_unless_results_must_be_reproducible(probes):
    def seconds():
        x = torch.empty(1, 8, 4096, 64, device="meta")
        return Trace(example_call(F.scaled_dot_product_attention, (x, x, x), None), CUDA).seconds

    before = seconds()
    calibration.calibrate(CUDA, 1000 * MIB)
    assert seconds() == pytest.approx(10 * before, rel=0.05)
    torch.use_deterministic_algorithms(True)
    try:
        assert seconds() == before
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_card_that_others_are_using_is_timed_again_later(probes, monkeypatch):
    def measured(device, rates):
        return {"half_flops": 1e9 / calibration._seconds(lambda: None)}

    monkeypatch.setattr(calibration, "_measured", measured)
    monkeypatch.setattr(torch.cuda, "Event", event := mock.Mock())
    event().elapsed_time.side_effect = [3, 5, 4, 6, 4, 3, 5, *[1] * 6, 9]
    calibration.calibrate(CUDA, 1000 * MIB)
    assert calibration.rates_of(CUDA) == SPECIFIED
    calibration.calibrate(CUDA, 1000 * MIB)
    assert calibration.rates_of(CUDA).half_flops == pytest.approx(1e12)


def test_short_kernels_wait_for_python_unless_a_long_one_is_ahead_of_them():
    def seconds(function):
        inputs = torch.empty(16384, 16384, device="meta"), torch.empty(8, device="meta")
        return plan_of(Trace(example_call(function, inputs, None), CUDA), 1 << 40).seconds

    def short(x):
        for _ in range(1000):
            x = x.sin()
        return x

    launches, long = 1000 * SPECIFIED.python_seconds, seconds(lambda x, y: x @ x)
    assert seconds(lambda x, y: short(y)) == pytest.approx(launches, rel=0.05) and long > 2 * launches
    assert seconds(lambda x, y: (short(y), x @ x)) == pytest.approx(long + launches, rel=0.02)
    assert seconds(lambda x, y: (x @ x, short(y))) < long + launches / 3


def test_with_no_cache_nothing_is_timed(probes, monkeypatch):
    monkeypatch.setenv("SNUGFIT_DISABLE_CACHE", "1")
    calibration.calibrate(CUDA, 1000 * MIB)
    assert not probes


@pytest.mark.gpu
def test_the_probes_keep_to_the_budget_and_leave_the_generator_alone(monkeypatch):
    monkeypatch.setattr(calibration, "_STEADY", math.inf)  # Other tests share the card.
    x = torch.randn(8192, 64, device="cuda")
    state, fitted = (
        torch.cuda.get_rng_state(),
        snugfit.fit(lambda x: (x @ x.T).sort().values[:, -1].sum(), 128 * MIB),
    )
    with snugfit.watch(128 * MIB, device="cuda"):
        fitted(x)
    assert calibration.calibrated_cards() == 1 and torch.equal(torch.cuda.get_rng_state(), state)
    assert 1e12 < calibration.rates_of(x.device).half_flops < 1e16
