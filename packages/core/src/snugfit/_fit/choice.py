"""Chooses how a graph runs within a budget: as it is, through a plan, or not at all."""

from __future__ import annotations

import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit._errors import BudgetError
from snugfit._fit.allocator import fragments
from snugfit._fit.budgets import USABLE, Budget
from snugfit._fit.cuda_settings import CudaSettings
from snugfit._fit.first_step import FirstStep
from snugfit._fit.plans import Plans
from snugfit._fit.refusals import refusal
from snugfit._fit.traces import Analysed, Trace
from snugfit._graph.facts import NEAR_MINIMUM, FittedGraph
from snugfit._graph.steps import TrainingStep

# A plan that was made for what was free is kept while its peak takes at most a third of the margin.
_WORTH_PLANNING_AGAIN, _TOLERATED = 1.5, 1.05
# Reading what is free took 0.45 ms between decoding steps on the CPU, so an ample reading is kept a moment.
_AMPLE, _RECENT_SECONDS = 4, 0.5
# What a step saves, and its gradients, are cut from the segments of its temporaries and hold them.
_WITH_FIXED_SEGMENTS = 0.75


@dataclass
class Share:
    """What one part of a longer call may use."""

    held_bytes: int = 0
    """What earlier parts returned and is still alive."""
    saved_bytes: int = 0
    """What autograd holds for earlier parts that ran as they are."""
    is_part: bool = False
    high_water_bytes: int = 0
    """The most that any part has needed. Under "min" there is no gain in staying below that."""
    returned: weakref.WeakKeyDictionary[Any, int] = field(default_factory=weakref.WeakKeyDictionary)
    cuda: CudaSettings = field(default_factory=CudaSettings)

    def fits(self, peak: int, limit: int | None) -> bool:
        return peak <= (self.high_water_bytes - self.held_bytes if limit is None else limit)

    def note(self, peak: int) -> None:
        self.high_water_bytes = max(self.high_water_bytes, self.held_bytes + peak)


class Chooser:
    def __init__(self, budget: Budget, fuse: bool | None, compile: bool, only_if_sure: bool = False) -> None:
        """With `only_if_sure`, a budget that the plain call may or may not meet is refused."""
        self.budget, self._only_if_sure = budget, only_if_sure
        self.always_plans = fuse is True or compile
        self._plans, self._first_step = Plans(fuse is not False, compile), FirstStep()
        self._readings: dict[torch.device, tuple[float, int | None]] = {}

    def limit(self, source: Analysed, share: Share, need: int | None = None) -> int | None:
        """The bytes that `source` may allocate now; None for "min". It asks for `need`, or its own peak."""
        need = source.peak_bytes if need is None else need
        budget = self._read(source.device, need)
        if budget is None:
            return None
        if not self.budget.is_auto:
            return budget - share.held_bytes - share.saved_bytes
        wanted = self._first_step.left_of(budget, source) if is_whole(source, share) else budget
        if source.differentiable and wanted < _AMPLE * need and source.device.type == "cuda" and fragments():
            wanted = int(wanted * _WITH_FIXED_SEGMENTS)
        # The margin and the ceiling are only guesses, so they give way to the smallest plan.
        floor = source.floor if source.floor * USABLE <= budget else 0
        return max(min(wanted, source.ceiling or wanted), floor)

    def _read(self, device: torch.device, need: int) -> int | None:
        read_at, budget = self._readings.get(device, (0.0, None))
        if budget is None or budget < _AMPLE * need or time.monotonic() - read_at > _RECENT_SECONDS:
            budget = self.budget.on(device)
            self._readings[device] = time.monotonic(), budget
        return budget

    def before_running(self, source: Analysed, peak: int, share: Share) -> None:
        if self.budget.is_auto and is_whole(source, share):
            self._first_step.note_call(self._readings[source.device][1] or 0, source)
            peak += self._first_step.state_bytes(source)
        share.cuda.prepare(source.device, peak, is_bounded=not self.budget.is_auto)

    def for_call(self, trace: Trace, share: Share) -> FittedGraph | None:
        """None where the model runs as it is."""
        if share.is_part and trace.differentiable:
            return self.for_part(trace, share)
        trace.is_in_doubt = False
        while True:
            limit = self.limit(trace, share)
            if limit is not None and limit < trace.floor and self._may_fit(trace, limit):
                trace.is_in_doubt = trace.peak_bytes > limit
                return None
            try:
                return self._within(trace, limit, share)
            except BudgetError as error:
                minimum = (error.minimum_bytes or 0) - self._held(share)
                floor, trace.floor = trace.floor, max(minimum, trace.floor)
                self._first_step.is_over = True  # Adam would never run here, so it is not Adam.
                now = self.limit(trace, share) or 0
                if trace.floor == floor or not (now >= trace.floor or self._may_fit(trace, now)):
                    raise

    def _may_fit(self, source: Analysed, limit: int | None) -> bool:
        """As it is. A workspace that a library chooses is priced at its worst: no ground to refuse."""
        least = source.peak_bytes if self._only_if_sure else source.least_peak_bytes
        return limit is not None and least <= limit

    def for_part(self, part: Analysed, share: Share) -> FittedGraph | None:
        """The same for what lies between two gaps."""
        limit = self.limit(part, share)
        more = "That is for the call so far: it has a gap, and what follows may need more."
        if (step := part.facts.step) is not None:
            return self._for_part_of_a_step(part, step, limit, share, more)
        if share.fits(part.peak_bytes, limit):
            return None
        try:
            fitted = self._plans.get(part, None if limit is None else max(limit, 1))
        except BudgetError as error:
            if self._may_fit(part, limit):
                return None
            minimum = min(error.minimum_bytes or 0, part.peak_bytes)
            raise self._refusal(limit, minimum, part, share, f"\n{error}\n{more}") from None
        return fitted if fitted.peak_bytes < part.peak_bytes else None

    def _for_part_of_a_step(
        self, part: Analysed, step: TrainingStep, limit: int | None, share: Share, more: str
    ) -> FittedGraph | None:
        """What a part saves is lost to the parts that follow, which are not known yet. So parts run as they
        are only until they have saved as much as is left. Later ones save nothing, and run again."""
        if limit is not None and share.saved_bytes + 2 * part.peak_bytes <= limit:
            share.saved_bytes += step.saved_bytes
            return None
        part.graph.output_node().meta["saves_nothing"] = True
        try:
            # Like layers have a little less room each, and should share a plan.
            with suppress(BudgetError):
                return self._plans.get(part, None if limit is None else _rounded_down(max(limit, 1)))
            return self._plans.get(part, max(limit or 0, 1))
        except BudgetError as error:
            if self._may_fit(part, limit):
                share.saved_bytes += step.saved_bytes
                return None
            minimum = min(error.minimum_bytes or 0, part.peak_bytes)
            raise self._refusal(limit, minimum, part, share, f"\n{error}\n{more}") from None
        finally:
            del part.graph.output_node().meta["saves_nothing"]

    def _within(self, trace: Trace, limit: int | None, share: Share) -> FittedGraph | None:
        fits = share.fits(trace.peak_bytes, limit)
        if fits and (not self.always_plans or (trace.facts.step and trace.facts.step.obstacle)):
            return None
        plan = trace.plan
        if plan is None or not self._still_serves(trace, *plan, limit):
            if fits and limit is not None and limit <= trace.unplannable_bytes:
                return None
            try:
                plan = trace.plan = limit, self._plan_or_refuse(trace, limit, share)
            except BudgetError:
                if not fits or limit is None:
                    raise
                trace.unplannable_bytes = limit
                return None
        least = trace.with_overheads(plan[1].peak_bytes)
        gains_nothing = limit is None and trace.peak_bytes <= least * NEAR_MINIMUM
        return None if gains_nothing and not self.always_plans else plan[1]

    def _still_serves(self, trace: Trace, then: int | None, fitted: FittedGraph, now: int | None) -> bool:
        """What is free changes a little from call to call, which is no reason to plan again."""
        if then is None or now is None:
            return then is now
        most = now * _TOLERATED if self.budget.is_auto and now != trace.floor else now
        return trace.with_overheads(fitted.peak_bytes) <= most and now <= then * _WORTH_PLANNING_AGAIN

    def _plan_or_refuse(self, trace: Trace, limit: int | None, share: Share) -> FittedGraph:
        if limit is None:
            return self._plans.get(trace, None)
        try:
            room = limit - trace.capture.constant_bytes if trace.with_overheads(0) <= limit else 0
            fitted = self._plans.get(trace, max(room, 1))
            if trace.with_overheads(fitted.peak_bytes) <= limit:
                return fitted
            least, details = fitted.peak_bytes, ""
        except BudgetError as error:
            least, details = error.minimum_bytes or 0, f"\n{error}"
        minimum = min(trace.with_overheads(least), trace.peak_bytes)
        raise self._refusal(limit, minimum, trace, share, details)

    def _refusal(
        self, limit: int | None, minimum: int, source: Analysed, share: Share, details: str
    ) -> BudgetError:
        return refusal(self.budget, source, limit or 0, minimum, self._held(share), details)

    def _held(self, share: Share) -> int:
        """What is free has had that taken off already."""
        return 0 if self.budget.is_auto else share.held_bytes + share.saved_bytes


def is_whole(source: Analysed, share: Share) -> bool:
    return isinstance(source, Trace) and not share.is_part and source.capture.gap is None


def _rounded_down(size: int) -> int:
    """To its four leading bits."""
    spare = max(size.bit_length() - 4, 0)
    return size >> spare << spare
