"""Chooses how a graph runs within a budget: as it is, through a plan, or not at all."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from snugfit._errors import BudgetError
from snugfit._graph.facts import TrainingStep
from snugfit._graph.fitted import NEAR_MINIMUM, FittedGraph
from snugfit._hardware.devices import hardware
from snugfit._memory.curves import Curve
from snugfit._plan.advice import BudgetAdvice
from snugfit._plan.budgets import USABLE, Budget, rounded_down
from snugfit._plan.cache import PlanCache
from snugfit._plan.first_step import FirstStep
from snugfit._plan.hooks import graph_curve
from snugfit._plan.ledger import Ledger, SharedDevice
from snugfit._plan.refusals import refusal
from snugfit._plan.traces import Analysed, Trace

# A plan that was made for what was free is kept while its peak takes at most a third of the margin.
_WORTH_PLANNING_AGAIN, _TOLERATED = 1.5, 1.05
# Reading what is free took 0.45 ms between decoding steps on the CPU, so an ample reading is kept a moment.
_AMPLE, _RECENT_SECONDS = 4, 0.5
# What a step saves, and its gradients, are cut from the segments of its temporaries and hold them.
_WITH_FIXED_SEGMENTS = 0.75


class Chooser:
    def __init__(
        self,
        budget: Budget,
        fuse: bool | None,
        compile: bool,
        host_bytes: Callable[[torch.device], int],
        only_if_sure: bool = False,
    ) -> None:
        """`host_bytes` tells how much of a device's activations may wait on the host.

        With `only_if_sure`, a budget that the plain call may or may not meet is refused.
        """
        self.budget, self._only_if_sure = budget, only_if_sure
        self.always_plans = fuse is True or compile
        self._plans, self._first_step = PlanCache(fuse is not False, compile, host_bytes), FirstStep()
        self._readings: dict[torch.device, tuple[float, int | None]] = {}
        self.shared_device: SharedDevice | None = None

    def tell_of_plans(self, on_plan: Callable[[str], None]) -> None:
        """`on_plan` is given the cause of each plan that is made."""
        self._plans.on_plan = on_plan

    def latest_budget(self, device: torch.device | None) -> int | None:
        """In bytes, as it was last read."""
        return self._readings[device][1] if device in self._readings else self.budget.fixed_bytes

    def limit(self, source: Analysed, ledger: Ledger, need: int | None = None) -> int | None:
        """The bytes that `source` may allocate now; None for "min". It asks for `need`, or its own peak."""
        own = self._own_limit(source, ledger, need)
        if own is None or self.shared_device is None:
            return own
        return min(own, self.shared_device.available_bytes(source, ledger, need))

    def _own_limit(self, source: Analysed, ledger: Ledger, need: int | None = None) -> int | None:
        need = source.peak_bytes if need is None else need
        budget = self._read(source.device, need)
        if budget is None:
            return None
        if not self.budget.is_auto:
            return budget - ledger.used_bytes
        wanted = self._first_step.left_of(budget, source) if ledger.is_whole(source) else budget
        if source.differentiable and wanted < _AMPLE * need and hardware(source.device).fragments():
            wanted = int(wanted * _WITH_FIXED_SEGMENTS)
        # What is free differs a little in each process, and a stored plan is found by its budget.
        wanted = max(rounded_down(wanted, 6), need * (need <= wanted))
        # The margin and the ceiling are only guesses, so they give way to the smallest plan.
        floor = source.floor if source.floor * USABLE <= budget else 0
        return max(min(wanted, source.ceiling or wanted), floor)

    def _read(self, device: torch.device, need: int) -> int | None:
        read_at, budget = self._readings.get(device, (0.0, None))
        if budget is None or budget < _AMPLE * need or time.monotonic() - read_at > _RECENT_SECONDS:
            budget = self.budget.on(device)
            self._readings[device] = time.monotonic(), budget
        return budget

    def before_running(self, source: Analysed, peak: int, ledger: Ledger) -> None:
        if self.budget.is_auto and ledger.is_whole(source):
            self._first_step.note_call(self._readings[source.device][1] or 0, source)
            peak += self._first_step.state_bytes(source)
        ledger.cuda.prepare(source.device, peak, is_bounded=not self.budget.is_auto)

    def for_call(self, trace: Trace, ledger: Ledger) -> FittedGraph | None:
        """None where the model runs as it is."""
        if ledger.is_part and trace.differentiable:
            return self.for_part(trace, ledger)
        return self._beside_others(partial(self._for_whole, trace, ledger), trace, ledger)

    def for_whole_call(self, trace: Trace, ledger: Ledger) -> FittedGraph | None:
        """As `for_call`, with a refusal that is meant for the user."""
        try:
            return self.for_call(trace, ledger)
        except BudgetError as error:
            if not ledger.is_part and (advice := self.advice(trace)):
                first, _, rest = str(error).partition("\n")
                error.args = ("\n".join(filter(None, (first, advice.text(error.minimum_bytes or 0), rest))),)
            raise

    def advice(self, trace: Trace) -> BudgetAdvice | None:
        """There is none where a budget is for more than this graph, as under `offload`."""
        if self.shared_device or trace.capture.gap:
            return None
        return BudgetAdvice(trace, self._plans.fuse, self._plans.host_bytes(trace.device))

    def for_part(self, part: Analysed, ledger: Ledger) -> FittedGraph | None:
        """The same for what lies between two gaps."""
        return self._beside_others(partial(self._for_part, part, ledger), part, ledger)

    def for_larger(
        self,
        trace: Trace,
        ledger: Ledger,
        adapt: Callable[[FittedGraph | None, int | None], FittedGraph | None],
    ) -> None:
        """For a call within `trace`, which nobody has asked for yet, so no margin or state gives way to it.

        `adapt` is given the choice and the limit, and returns the choice with that call's peak.
        """
        if device := self.shared_device:
            device.offer(trace, ledger, min(trace.peak_bytes, self._own_limit(trace, ledger) or 0))
        limit = self.limit(trace, ledger)
        if limit is not None and limit < trace.least_planned_bytes:
            raise BudgetError("It has been refused before.")
        try:
            fitted = self._within(trace, limit, ledger)
        except BudgetError as error:
            trace.least_planned_bytes = (error.minimum_bytes or 0) - self._held(ledger)
            raise
        fitted = adapt(fitted, limit)
        if device:
            device.commit(trace, ledger, fitted)

    def curve(self, trace: Trace, limit: int) -> Curve[None]:
        """The limits below `limit` that `plan_or_refuse` is likely to meet, each with its time."""
        constants = trace.capture.constant_bytes
        options = self._plans.fuse, self._plans.host_bytes(trace.device)
        points = graph_curve(trace.graph, trace.facts, limit - constants, *options)
        return Curve(each._replace(nbytes=trace.with_overheads(each.nbytes)) for each in points)

    def _beside_others(
        self, choose: Callable[[], FittedGraph | None], source: Analysed, ledger: Ledger
    ) -> FittedGraph | None:
        if (device := self.shared_device) is None:
            return choose()
        own = self._own_limit(source, ledger)
        device.offer(source, ledger, min(source.peak_bytes, own or 0))
        try:
            fitted = choose()
        except BudgetError as error:
            least = (error.minimum_bytes or 0) - ledger.used_bytes
            if own is not None and least > own:
                raise
            device.require(least)
            fitted = choose()
        device.commit(source, ledger, fitted)
        return fitted

    def _for_whole(self, trace: Trace, ledger: Ledger) -> FittedGraph | None:
        trace.is_in_doubt = False
        while True:
            limit = self.limit(trace, ledger)
            if limit is not None and limit < trace.floor and self._may_fit(trace, limit):
                trace.is_in_doubt = trace.peak_bytes > limit
                return None
            try:
                return self._within(trace, limit, ledger)
            except BudgetError as error:
                minimum = (error.minimum_bytes or 0) - self._held(ledger)
                floor, trace.floor = trace.floor, max(minimum, trace.floor)
                # Adam would never run here, so it is not Adam.
                self._first_step.is_over |= bool(trace.trained_bytes)
                now = self.limit(trace, ledger) or 0
                if trace.floor == floor or not (now >= trace.floor or self._may_fit(trace, now)):
                    raise

    def _may_fit(self, source: Analysed, limit: int | None) -> bool:
        """As it is. A workspace that a library chooses is priced at its worst: no ground to refuse."""
        least = source.peak_bytes if self._only_if_sure else source.least_peak_bytes
        return limit is not None and least <= limit

    def _for_part(self, part: Analysed, ledger: Ledger) -> FittedGraph | None:
        limit = self.limit(part, ledger)
        if (step := part.facts.step) is not None:
            return self._for_part_of_a_step(part, step, limit, ledger)
        if ledger.fits(part.peak_bytes, limit):
            return None
        try:
            fitted = self._plans.get(part, None if limit is None else max(limit, 1))
        except BudgetError as error:
            if self._may_fit(part, limit):
                return None
            minimum = min(error.minimum_bytes or 0, part.peak_bytes)
            raise self._refusal(limit, minimum, part, ledger, f"\n{error}") from None
        return fitted if fitted.peak_bytes < part.peak_bytes else None

    def _for_part_of_a_step(
        self, part: Analysed, step: TrainingStep, limit: int | None, ledger: Ledger
    ) -> FittedGraph | None:
        """What a part saves is lost to the parts that follow, which are not known yet. So parts run as they
        are only until they have saved as much as is left. Later ones save nothing, and run again."""
        if limit is not None and ledger.saved_bytes + 2 * part.peak_bytes <= limit:
            ledger.saved_bytes += step.saved_bytes
            return None
        try:
            # Each repeated layer sees a slightly smaller budget; round it down so that they share a plan.
            with suppress(BudgetError):
                return self._plans.get(part, None if limit is None else rounded_down(max(limit, 1), 4), True)
            return self._plans.get(part, max(limit or 0, 1), True)
        except BudgetError as error:
            if self._may_fit(part, limit):
                ledger.saved_bytes += step.saved_bytes
                return None
            minimum = min(error.minimum_bytes or 0, part.peak_bytes)
            raise self._refusal(limit, minimum, part, ledger, f"\n{error}") from None

    def _within(self, trace: Trace, limit: int | None, ledger: Ledger) -> FittedGraph | None:
        fits = ledger.fits(trace.peak_bytes, limit)
        if fits and (not self.always_plans or (trace.facts.step and trace.facts.step.obstacle)):
            return None
        plan = trace.plan
        if plan is None or not self._still_serves(trace, *plan, limit):
            if fits and limit is not None and limit <= trace.unplannable_bytes:
                return None
            try:
                plan = trace.plan = limit, self.plan_or_refuse(trace, limit, ledger)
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

    def plan_or_refuse(self, trace: Trace, limit: int | None, ledger: Ledger) -> FittedGraph:
        if limit is None:
            return self._plans.get(trace, None)
        try:
            for_graph = limit - trace.capture.constant_bytes if trace.with_overheads(0) <= limit else 0
            fitted = self._plans.get(trace, max(for_graph, 1))
            if trace.with_overheads(fitted.peak_bytes) <= limit:
                return fitted
            least, details = fitted.peak_bytes, ""
        except BudgetError as error:
            least, details = error.minimum_bytes or 0, f"\n{error}"
        minimum = min(trace.with_overheads(least), trace.peak_bytes)
        raise self._refusal(limit, minimum, trace, ledger, details)

    def _refusal(
        self, limit: int | None, minimum: int, source: Analysed, ledger: Ledger, details: str
    ) -> BudgetError:
        return refusal(
            self.budget, source, limit or 0, minimum, self._held(ledger), details, ledger.is_whole(source)
        )

    def _held(self, ledger: Ledger) -> int:
        """What is free has had that taken off already."""
        return 0 if self.budget.is_auto else ledger.used_bytes
