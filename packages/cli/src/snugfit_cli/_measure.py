"""Measures one way of running a model: its peak memory, its time and its results."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

import snugfit

_TIMED_CALLS = 3


@dataclass(frozen=True)
class Run:
    peak_bytes: int
    seconds: float
    outputs: Sequence[torch.Tensor]


def measure(
    call: Callable[[], Sequence[torch.Tensor]], device: torch.device, budget: str | None = None
) -> Run:
    """Watches the first call, which also warms up, and takes the median time of a few more."""
    with snugfit.watch(budget, device=device) as usage:
        outputs = call()
    seconds = statistics.median(_time(call, device) for _ in range(_TIMED_CALLS))
    return Run(usage.peak_bytes, seconds, outputs)


def largest_error(run: Run, reference: Run) -> float:
    """The largest absolute difference between two runs' outputs; NaN if either has one."""
    pairs = zip(run.outputs, reference.outputs, strict=True)
    return torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max().item()


def _time(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start
