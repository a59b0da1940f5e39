"""Shares the updates of the host's state between the CPU and the link, by how the first steps went.

The plan's probes run one at a time, and fit in a server's cache. In a real step the two compete for the
host's memory: a Xeon that probed at 2.5 billion parameters a second then updated 1.1 billion.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from snugfit_elixir_chunk._layout import Place
from snugfit_elixir_chunk._runtime.lanes import Fence
from snugfit_elixir_chunk._runtime.stores import Bundle

TIMED_STEPS = 3
# The CPU's work also slows the link and the model's own thread. For GPT-2 XL on an H200, a step took 595 ms
# with 0 or 4 of 19 chunks on the CPU, and 655 ms with 6; both ended together at 5.
_CPU_HANDICAP = 1.25


class Balance:
    def __init__(self, timed_steps: int) -> None:
        self._steps_left = timed_steps
        self._seconds: tuple[list[float], list[float]] = [], []
        """For an element: streamed, and on the CPU."""
        self._chosen: dict[int, bool] = {}

    def is_by_cpu(self, bundle: Bundle) -> bool:
        """The two round differently, so a choice by the clock is not deterministic."""
        is_allowed = bundle.lanes.device.type == "cpu" or not torch.are_deterministic_algorithms_enabled()
        return is_allowed and self._chosen.get(bundle.index, bundle.places.is_updated_by_cpu)

    def timed(self, job: Callable[[], Fence], by_cpu: bool, elements: int) -> Callable[[], Fence]:
        """A streaming job waits for its slots, so it too lasts about as long as its work."""
        samples = self._seconds[by_cpu]

        def run() -> Fence:
            began, fence = time.perf_counter(), job()
            samples.append((time.perf_counter() - began) / elements)
            return fence

        return run if self._steps_left else job

    def start_step(self, bundles: Sequence[Bundle]) -> None:
        """Each chunk goes to whichever would finish it first."""
        if not self._steps_left or not any(self._seconds):
            return
        (streamed, by_cpu), self._seconds = self._seconds, ([], [])
        self._steps_left -= 1
        if streamed and by_cpu:
            costs, busy = (statistics.median(streamed), statistics.median(by_cpu) * _CPU_HANDICAP), [0.0, 0.0]
            shared = [each for each in bundles if each.state and each.places.state is Place.HOST]
            for bundle in shared:
                ends = [before + cost * bundle.shard_size for before, cost in zip(busy, costs, strict=True)]
                side = self._chosen[bundle.index] = ends[1] < ends[0]
                busy[side] = ends[side]
            if self._steps_left and len(shared) > 1 and not all(busy):
                # A side with no work is never timed again, so one slow step would be its last.
                self._chosen[shared[-1].index] = not busy[True]
