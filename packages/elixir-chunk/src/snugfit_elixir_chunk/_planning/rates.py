"""Measures how fast this machine moves and updates state. Each figure is the best of a few short runs."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from snugfit.internal.devices import Settings, TransferRates
from snugfit_elixir_chunk._collectives import Group
from snugfit_elixir_chunk._runtime.lanes import Fence, Lane, Lanes
from snugfit_kernels.internal import Adam, optimizer_step

_RUNS = 3
# In elements, of which the probe holds 16 bytes each on both sides. On the CPU the choice matters little.
_LARGEST_PROBE = {"cuda": 1 << 23, "cpu": 1 << 18}
_PROBE_SHARE = 128
_ADAM = Adam(step=1, lr=1e-3, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.0, decoupled=True)


def measure(device: torch.device, group: Group, budget_bytes: int) -> TransferRates:
    """A collective. It takes an eighth of the budget at most, which is the same on all ranks."""
    numel = min(1 << max((budget_bytes // _PROBE_SHARE).bit_length() - 1, 6), _LARGEST_PROBE[device.type])
    rates = _measure_alone(device, numel, Settings.now())
    if group.size == 1:
        return rates
    lanes = Lanes(device)
    whole = lanes.zeros(16 * numel // group.size * group.size, torch.uint8, on_host=False)
    latency, seconds = (
        _seconds(lanes, functools.partial(group.gather, each)) for each in (whole[: group.size], whole)
    )
    latency += rates.latency_seconds
    return replace(rates, gather=whole.nbytes / seconds, latency_seconds=2 * latency)


@functools.cache
def _measure_alone(device: torch.device, numel: int, settings: Settings) -> TransferRates:
    lanes, fence = Lanes(device), Fence()
    here, there = (
        lanes.zeros(4 * numel, torch.float32, on_host=on_host).chunk(4) for on_host in (False, True)
    )

    def copy(up: bool, down: bool, length: int = numel) -> None:
        other = Fence()
        with lanes.on(Lane.FETCH, fence):
            for at in (0, 1) * up:
                here[at][:length].copy_(there[at][:length], non_blocking=True)
        with lanes.on(Lane.STATE_DOWN, other):
            for at in (2, 3) * down:
                there[at][:length].copy_(here[at][:length], non_blocking=True)
        lanes.join(fence, other)

    def update(rows: tuple[torch.Tensor, ...]) -> Fence:
        gradient, rounded = rows[3].view(torch.bfloat16).chunk(2)
        optimizer_step(_ADAM, rows[0], gradient, *rows[1:3], rounded=rounded)
        return Fence()

    def update_on_cpu() -> None:
        lanes.in_background(lambda: update(there), fence, computes=True)
        lanes.join(fence)

    ways = ((True, False), (False, True), (True, True))
    up, down, both = [8 * numel / _seconds(lanes, functools.partial(copy, *way)) for way in ways]
    on_device, on_cpu = [16 * numel / _seconds(lanes, work) for work in (lambda: update(here), update_on_cpu)]
    return TransferRates(up, down, both, on_device, on_cpu, _seconds(lanes, lambda: copy(True, True, 1)))


def _seconds(lanes: Lanes, work: Callable[[], object]) -> float:
    times = []
    for _ in range(_RUNS):
        lanes.finish()
        start = time.perf_counter()
        work()
        lanes.finish()
        times.append(time.perf_counter() - start)
    return min(times)
