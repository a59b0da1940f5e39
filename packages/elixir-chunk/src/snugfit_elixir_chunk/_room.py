"""Holds each call within what the model state leaves of the device, and moves state out if it must."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snugfit import BudgetError
from snugfit._fit.budgets import Budget
from snugfit._fit.choice import Chooser, Share, is_whole
from snugfit._fit.traces import Analysed, Trace
from snugfit._fit.wrappers import Options
from snugfit._graph.facts import FittedGraph
from snugfit._sizes import format_size
from snugfit_elixir_chunk._planning.choice import Activations, Division, Problem
from snugfit_elixir_chunk._planning.plan import OffloadPlan, describe
from snugfit_elixir_chunk._planning.profile import output_allowance
from snugfit_elixir_chunk._runtime.engine import Engine

_UNLIMITED = 1 << 62
# A call with a gap has no known minimum, but a refusal should not name a budget that leaves it nothing.
_LEAST_FOR_PARTS = 1 << 20
# State never moves back. So evaluation, which chunks cheaply, claims only this much unless it must.
_SHARE_WITHOUT_GRADIENTS = 0.25


class LiveGraph:
    """What a call keeps for its backward pass. It lives as long as the call's autograd nodes do."""

    def __init__(self) -> None:
        self.nbytes = 0


class Room(Chooser):
    """`budget` is the one that the user gave `fit`, if any. It holds as well."""

    def __init__(self, options: Options) -> None:
        budget = Budget(None, _UNLIMITED, False) if options.budget.is_auto else options.budget
        super().__init__(budget, options.fuse, False, only_if_sure=True)
        self.input_bytes = 0
        """Of the call in progress."""
        self._engine: Engine | None = None
        self._allowed_bytes = _UNLIMITED
        self._graph, self._earlier = LiveGraph(), weakref.WeakSet[LiveGraph]()

    def start_call(self) -> None:
        self._graph = LiveGraph()

    def end_call(self) -> LiveGraph:
        graph, self._graph = self._graph, LiveGraph()
        self._earlier.add(graph)
        return graph

    def as_asked(self, trace: Trace) -> Activations:
        """The call under the user's own options alone."""
        fitted = super().for_call(trace, Share()) if trace.capture.gap is None else None
        if fitted is None:
            return Activations(trace.peak_bytes, trace.seconds)
        return Activations(trace.with_overheads(fitted.peak_bytes), fitted.seconds, False, fitted.notes)

    def within(self, trace: Trace, limit: int) -> Activations:
        if trace.capture.gap is not None:  # Its parts are fitted as they come, and may yet be refused.
            return Activations(max(limit, min(trace.peak_bytes, _LEAST_FOR_PARTS)), trace.seconds)
        fitted = self._plan_or_refuse(trace, limit, Share())
        note = f"Activations are chunked, from {format_size(trace.peak_bytes)}."
        return Activations(limit, fitted.seconds, True, (note, *fitted.notes))

    def start(self, engine: Engine, problem: Problem, division: Division, trace: Trace) -> None:
        self._engine, self._division, self._unverified = engine, division, trace.unverified
        self._device, self._host = problem.device, problem.host
        self._buffer_bytes = problem.other_bytes - self.input_bytes - output_allowance(trace)
        self._most_bytes = problem.other_bytes + division.activations.nbytes
        self._chunked_share = 1.0
        if division.activations.is_chunked:
            self._allowed_bytes = division.activations.nbytes
            self._chunked_share = self._allowed_bytes / max(trace.peak_bytes, 1)

    @property
    def plan(self) -> OffloadPlan:
        assert self._engine is not None
        where = self._engine.lanes.device, self._engine.ranks.size
        return describe(
            self._division.choice,
            *where,
            self._most_bytes,
            self._unverified,
            self._division.activations.notes,
        )

    def limit(self, source: Analysed, share: Share, need: int | None = None) -> int | None:
        asked = super().limit(source, share, need)
        if asked is None or self._engine is None:
            return asked
        if need is not None and source.differentiable:  # It may now run as it is, with no trace of its own.
            self._graph.nbytes = need
        free = self._device.nbytes - self._division.choice.device_bytes - self._beside(source, share, need)
        return min(asked, free, self._allowed_bytes if is_whole(source, share) else free)

    def for_call(self, trace: Trace, share: Share) -> FittedGraph | None:
        if share.is_part and trace.differentiable:
            return self.for_part(trace, share)
        return self._with_room(super().for_call, trace, share)

    def for_part(self, part: Analysed, share: Share) -> FittedGraph | None:
        return self._with_room(super().for_part, part, share)

    def _beside(self, source: Analysed, share: Share, need: int | None = None) -> int:
        """All else on the device that is not model state."""
        results = 0
        if isinstance(source, Trace) and is_whole(source, share):
            if "output_allowance" not in (known := source.graph.output_node().meta):
                known["output_allowance"] = output_allowance(source)
            results = known["output_allowance"] * (need or 1) // (max(source.peak_bytes, 1) if need else 1)
        earlier = sum(each.nbytes for each in self._earlier)
        return (
            self._buffer_bytes + self.input_bytes + earlier + results + share.held_bytes + share.saved_bytes
        )

    def _with_room(
        self, choose: Callable[[Any, Share], FittedGraph | None], source: Analysed, share: Share
    ) -> FittedGraph | None:
        beside, asked = self._beside(source, share), super().limit(source, share)
        wanted = min(source.peak_bytes, asked or 0)
        if not source.differentiable:
            wanted = min(wanted, int(_SHARE_WITHOUT_GRADIENTS * self._device.nbytes))
        elif is_whole(source, share):
            wanted = int(wanted * self._chunked_share)
            self._allowed_bytes = max(self._allowed_bytes, wanted)
        self._make_room(beside + wanted)
        try:
            fitted = choose(source, share)
        except BudgetError as error:
            least = (error.minimum_bytes or 0) - share.held_bytes - share.saved_bytes
            if asked is not None and least > asked:
                raise
            self._require(beside + least)
            self._allowed_bytes = max(self._allowed_bytes, least)
            fitted = choose(source, share)
        peak = source.peak_bytes if fitted is None else fitted.peak_bytes
        if fitted is not None and isinstance(source, Trace):
            peak = source.with_overheads(peak)
        self._require(beside + peak)  # Under "min", no limit has held it.
        self._most_bytes = max(self._most_bytes, beside + peak)
        if step := source.facts.step:
            kept = step.saved_bytes if fitted is None else peak
            self._graph.nbytes = kept if is_whole(source, share) else share.held_bytes + share.saved_bytes
        return fitted

    def _least_state_bytes(self) -> int:
        return int(self._division.table.least_device_bytes(self._host.nbytes, self._division.choice.layout))

    def _make_room(self, wanted: int) -> None:
        """As much of it as can be had."""
        division = self._division
        if division.choice.device_bytes + wanted <= self._device.nbytes:
            return
        state = max(self._device.nbytes - wanted, self._least_state_bytes())
        if state < division.choice.device_bytes:
            choice = division.table.fastest(
                state, self._host.nbytes, division.activations.seconds, division.choice.layout
            )
            assert choice is not None and self._engine is not None
            self._engine.rearrange(choice.layout)
            self._division = replace(division, choice=choice)

    def _require(self, needed: int) -> None:
        if self._division.choice.device_bytes + needed <= self._device.nbytes:
            return
        if (minimum := self._least_state_bytes() + needed) > self._device.nbytes:
            raise BudgetError(
                f"The call does not fit in a {self._device}, even with all the state on the host that a "
                f"{self._host} allows. It needs {format_size(minimum)} ({minimum:,} bytes), of which "
                f"{format_size(needed)} are activations, inputs and results.",
                minimum_bytes=minimum,
            ) from None
        self._make_room(needed)
