"""The first steps' times decide which chunks the CPU updates."""

import threading

import pytest
import torch
from torch.testing import assert_close

from offload_models import engine_of, net, offloaded, take_steps
from snugfit_elixir_chunk._runtime.balance import TIMED_STEPS, Balance
from snugfit_elixir_chunk._runtime.updates import Updates


def shares(model):
    engine = engine_of(model)
    return [engine._updates.balance.is_by_cpu(each) for each in engine.bundles if not each.places.state]


def small(device):
    model, optimizer = offloaded(net().double(), device=device, device_budget="1100KB")
    assert set(shares(model)) == {False, True}
    return model, optimizer


class Clock(threading.local):
    """Each thread's time passes only as it is told."""

    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def seconds(monkeypatch):
    """How long an update of each kind seems to last."""
    clock, seconds = Clock(), {"_on_cpu": 1.0, "_stream": 1.0}
    monkeypatch.setattr("snugfit_elixir_chunk._runtime.balance.time", clock)
    for name in seconds:
        work = getattr(Updates, name)

        def lasting(*args, name=name, work=work):
            clock.now += seconds[name]
            return work(*args)

        monkeypatch.setattr(Updates, name, lasting)
    return seconds


@pytest.mark.parametrize(("slow", "by_cpu"), [("_on_cpu", False), ("_stream", True)])
def test_the_slow_side_loses_its_share_and_the_steps_are_still_torchs(slow, by_cpu, seconds):
    seconds[slow] = 1000.0
    (model, optimizer), plain = small("cpu"), net().double()
    engine_of(model)._updates.balance = Balance(TIMED_STEPS)
    take_steps(model, optimizer, 4), take_steps(plain, torch.optim.AdamW(plain.parameters()), 4)
    assert shares(model).count(by_cpu) == len(shares(model)) > 4
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("slow", "by_cpu"), [("_on_cpu", True), ("_stream", False)])
def test_a_side_that_was_slow_only_at_first_wins_its_share_back(slow, by_cpu, seconds):
    seconds[slow] = 1000.0
    model, optimizer = small("cpu")
    engine_of(model)._updates.balance = Balance(TIMED_STEPS)
    take_steps(model, optimizer, 1), model.state_dict()
    seconds[slow] = 0.001
    take_steps(model, optimizer, 3)
    assert set(shares(model)) == {by_cpu}


@pytest.mark.gpu
def test_deterministic_algorithms_leave_every_update_to_the_card():
    model, _ = small("cuda")
    torch.use_deterministic_algorithms(True)
    try:
        assert not any(shares(model))
    finally:
        torch.use_deterministic_algorithms(False)
