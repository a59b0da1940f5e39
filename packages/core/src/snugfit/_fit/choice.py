"""Chooses how a graph runs within a budget: as it is, through a plan, or not at all."""

from __future__ import annotations

import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit._errors import BudgetError
from snugfit._fit.budgets import Budget
from snugfit._fit.plans import Plans
from snugfit._fit.traces import Analysed, Trace
from snugfit._graph.facts import NEAR_MINIMUM, FittedGraph
from snugfit._graph.steps import TrainingStep
from snugfit._sizes import format_size

_WORTH_PLANNING_AGAIN = 1.5
# Reading what is free took 0.45 ms between decoding steps on the CPU, so an ample reading is kept a moment.
_AMPLE, _RECENT_SECONDS = 4, 0.5
_TRAINING = "\nGradients are on, so that covers the backward pass too. For inference, use torch.no_grad()."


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

    def fits(self, peak: int, limit: int | None) -> bool:
        return peak <= (self.high_water_bytes - self.held_bytes if limit is None else limit)

    def note(self, peak: int) -> None:
        self.high_water_bytes = max(self.high_water_bytes, self.held_bytes + peak)


class Chooser:
    def __init__(self, budget: Budget, fuse: bool | None, compile: bool) -> None:
        self.budget = budget
        self.always_plans = fuse is True or compile
        self._plans = Plans(fuse is not False, compile)
        self._readings: dict[torch.device, tuple[float, int | None]] = {}

    def limit(self, source: Analysed, share: Share, need: int | None = None) -> int | None:
        """The bytes that `source` may allocate now; None for "min". It asks for `need`, or its own peak."""
        read_at, budget = self._readings.get(source.device, (0.0, None))
        need = source.peak_bytes if need is None else need
        if budget is None or budget < _AMPLE * need or time.monotonic() - read_at > _RECENT_SECONDS:
            budget = self.budget.on(source.device)
            self._readings[source.device] = time.monotonic(), budget
        if budget is None:
            return None
        if not self.budget.is_auto:
            return budget - share.held_bytes - share.saved_bytes
        return budget if source.ceiling is None else min(budget, source.ceiling)

    def for_call(self, trace: Trace, share: Share) -> FittedGraph | None:
        """None where the model runs as it is."""
        if share.is_part and trace.differentiable:
            return self.for_part(trace, share)
        try:
            return self._within(trace, self.limit(trace, share), share)
        except BudgetError as error:
            # A ceiling is only a guess at what is free, so it gives way to the smallest plan.
            if trace.ceiling is None or trace.ceiling >= (error.minimum_bytes or 0):
                raise
            trace.ceiling = error.minimum_bytes
        return self._within(trace, self.limit(trace, share), share)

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
            raise self._refusal(limit, error.minimum_bytes or 0, part, share, f"\n{error}\n{more}") from None
        finally:
            del part.graph.output_node().meta["saves_nothing"]

    def _within(self, trace: Trace, limit: int | None, share: Share) -> FittedGraph | None:
        fits = share.fits(trace.peak_bytes, limit)
        if fits and not self.always_plans:
            return None
        plan = trace.plan
        if plan is None or not _still_serves(trace, *plan, limit):
            plan = trace.plan = limit, self._plan_or_refuse(trace, limit, share)
        least = trace.with_overheads(plan[1].peak_bytes)
        gains_nothing = limit is None and trace.peak_bytes <= least * NEAR_MINIMUM
        return None if gains_nothing and not self.always_plans else plan[1]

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
        minimum = trace.with_overheads(least)
        minimum = minimum if self.always_plans else min(minimum, trace.peak_bytes)
        raise self._refusal(limit, minimum, trace, share, details)

    def _refusal(
        self, limit: int | None, minimum: int, source: Analysed, share: Share, details: str
    ) -> BudgetError:
        held = 0 if self.budget.is_auto else share.held_bytes + share.saved_bytes
        given = f"{format_size((limit or 0) + held)}{' that is free' * self.budget.is_auto}"
        minimum += held
        return BudgetError(
            f"The call does not fit in {given}. The smallest budget that works is {format_size(minimum)} "
            f"({minimum:,} bytes); as it is, it needs {format_size(source.peak_bytes + held)}."
            f"{self.budget.hint}{_TRAINING * source.differentiable}{details}",
            minimum_bytes=minimum,
        )


def _rounded_down(size: int) -> int:
    """To its four leading bits."""
    spare = max(size.bit_length() - 4, 0)
    return size >> spare << spare


def _still_serves(trace: Trace, then: int | None, fitted: FittedGraph, now: int | None) -> bool:
    """What is free changes a little from call to call, which is no reason to plan again."""
    if then is None or now is None:
        return then is now
    return trace.with_overheads(fitted.peak_bytes) <= now <= then * _WORTH_PLANNING_AGAIN
