"""Makes one call within its budget: as it is if it fits, otherwise through a fitted graph."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._call.capture import ACTIVITY
from snugfit._call.objects import Sealed
from snugfit._errors import SnugfitError, SnugfitWarning
from snugfit._fit.by_modules import run_by_modules
from snugfit._fit.choice import Chooser, Share
from snugfit._fit.envelopes import Envelopes
from snugfit._fit.locks import SharedLock
from snugfit._fit.plan import Plan, describe_plan
from snugfit._fit.traces import Analysed, Trace, TraceCache
from snugfit._graph.facts import FittedGraph
from snugfit._graph.infer import plain_dispatch
from snugfit._torch_private import allow_writes_with_gradients, is_transformed

_AFTER_OUT_OF_MEMORY, _OUT_OF_MEMORY_TRIES = 0.6, 5
_OVERLAP = "the call writes into a tensor that shares memory with another of its inputs"


class Fitter(Sealed):
    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._traces, self._envelopes = TraceCache(), Envelopes()
        self._lock, self._thread, self._warned = SharedLock(), threading.local(), set[str]()

    @property
    def is_bypassed(self) -> bool:
        """Inside a trace, or a call that is already budgeted, a fitted model is the plain one."""
        return ACTIVITY.tracing or getattr(self._thread, "running", False)

    def plan(self, call: Call) -> Plan:
        trace = self.trace(call)
        self._warn_about(trace)
        fitted = self._chooser.for_call(trace, Share())
        return describe_plan(trace, fitted, self._chooser.limit(trace, Share()))

    def trace(self, call: Call) -> Trace:
        with self._lock.alone():
            if found := self._traces.find(call):
                return found[0]
            trace = Trace(call)
            if not any(tensor.is_meta for tensor in trace.capture.bind(call) or ()):
                self._traces.add(call, trace)
        return trace

    def call(self, call: Call, share: Share | None = None) -> Any:
        if is_transformed():
            self._warn_once(
                "The model runs as it is, with no budget, inside a torch.func transform or a dual level."
            )
            return call.run()
        share = share or Share()
        for _ in range(_OUT_OF_MEMORY_TRIES):
            with suppress(_Retry):
                return self._attempt(call, share, retry=True)
            # Only now is the traceback gone, and with it the failed attempt's tensors.
            torch.cuda.empty_cache()
        return self._attempt(call, share, retry=False)

    def _attempt(self, call: Call, share: Share, retry: bool) -> Any:
        with self._lock.shared():
            found = self._traces.find(call)
            if found is None and (like := self._known_to_fit(call, share)):
                with self._running(*like, retry):
                    return call.run()
        trace, inputs = found or self._trace_anew(call, share)
        self._warn_about(trace)
        if inputs is None or trace.capture.gap is not None:
            return self._across_gap(call, trace, share)
        fitted = self._chooser.for_call(trace, share)
        self._warn_about(trace, fitted)
        if fitted is not None and trace.writes_into_shared_memory(inputs):
            self.warn_unverified(_OVERLAP)
            fitted = None
        if fitted is not None and trace.capture.has_side_effects and not self._lock.is_mine:
            # Side effects are replayed onto the state that was checked, so no thread may come between.
            with self._lock.alone():
                return self._attempt(call, share, retry)
        peak = trace.peak_bytes if fitted is None else trace.with_overheads(fitted.peak_bytes)
        share.note(peak)
        with self._lock.shared(), self._running(trace, peak, retry, in_python=fitted is None):
            if fitted is None:
                return call.run()
            with plain_dispatch():
                outputs = fitted.module.forward(*inputs)
                allow_writes_with_gradients(outputs)
            return trace.capture.finish(call, outputs)

    def _known_to_fit(self, call: Call, share: Share) -> tuple[Trace, int] | None:
        like = None if self._chooser.always_plans else self._envelopes.around(call)
        if like is None or like[0].ceiling is not None or (share.is_part and like[0].differentiable):
            return None
        return like if share.fits(like[1], self._chooser.limit(like[0], share, like[1])) else None

    def _trace_anew(self, call: Call, share: Share) -> tuple[Trace, list[torch.Tensor] | None]:
        with self._lock.alone():
            if found := self._traces.find(call):
                return found
            trace = Trace(call)
            inputs = trace.capture.bind(call)
            _refuse_missing_data(trace, inputs or ())
            if inputs is None and trace.capture.gap is None:
                self.warn_unverified("the model's state changed while it was traced")
            self._traces.add(call, trace)
            limit = self._chooser.limit(trace, share)
            is_plain = trace.capture.gap is None and not self._chooser.always_plans
            if is_plain and share.fits(trace.peak_bytes, limit):
                self._envelopes.add(call, trace, share.high_water_bytes if limit is None else limit)
            return trace, inputs

    @contextmanager
    def _running(self, trace: Trace, peak: int, retry: bool, in_python: bool = True) -> Iterator[None]:
        self._thread.running = True
        try:
            yield
        except torch.OutOfMemoryError:
            # A graph makes its side effects after it ends; the model's own Python makes them as it goes.
            half_done = in_python and (trace.capture.has_side_effects or trace.differentiable)
            if not (retry and self._chooser.budget.is_auto and trace.is_repeatable) or half_done:
                raise
            trace.ceiling = int(peak * _AFTER_OUT_OF_MEMORY)
            raise _Retry from None
        finally:
            self._thread.running = False

    def _across_gap(self, call: Call, trace: Trace, share: Share) -> Any:
        gap, limit = trace.capture.gap, self._chooser.limit(trace, share)
        if gap is None or not gap.resumable:
            return self.by_modules(call, share)
        # What comes after a gap depends on the data, so an earlier run is trusted only with much to spare.
        if trace.seen_peak is not None and share.fits(2 * trace.seen_peak, limit):
            with self._lock.shared(), self._running(trace, 0, retry=False):
                return call.run()
        before, seen, saved = share.held_bytes, [0], 0

        def run_part(graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int) -> Any:
            nonlocal saved
            part, share.held_bytes = Analysed(graph), before + held
            seen.append(held + saved + part.peak_bytes)
            saved += part.facts.step.saved_bytes if part.facts.step else 0
            return self._run_part(part, inputs, share)

        # Until the last part has run, the model's attributes may hold tensors with no data.
        with self._lock.alone(), self._running(trace, 0, retry=False):
            result = trace.capture.run_in_parts(call, run_part)
        trace.seen_peak = max(seen)
        return result

    def _run_part(self, part: Analysed, inputs: Sequence[torch.Tensor], share: Share) -> Any:
        fitted = self._chooser.for_part(part, share)
        if fitted is None or part.writes_into_shared_memory(inputs):
            share.note(part.peak_bytes)
            return fx.GraphModule(torch.nn.Module(), part.graph, "Part").forward(*inputs)
        share.note(fitted.peak_bytes)
        with plain_dispatch():
            return fitted.module.forward(*inputs)

    def by_modules(self, call: Call, share: Share | None = None) -> Any:
        return run_by_modules(call, share or Share(), self.call, lambda: self.is_bypassed)

    def _warn_about(self, trace: Trace, fitted: FittedGraph | None = None) -> None:
        for reason in trace.unverified_with(fitted):
            self.warn_unverified(reason)
        for what in getattr(trace.capture, "blind_spots", ()):
            self._warn_once(
                f"The model is traced again on every call, because it reads {what}, where snugfit cannot see "
                "a change. Read that outside the call, and pass in the value."
            )

    def warn_unverified(self, reason: str) -> None:
        self._warn_once(f"The budget is unverified: {reason}. The parts that can be traced are fitted.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, SnugfitWarning, stacklevel=_callers_level())


class _Retry(Exception):
    """The device ran out of memory before anything had changed."""


def _callers_level() -> int:
    """The `stacklevel` of the innermost frame outside snugfit."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("snugfit."):
        frame, level = frame.f_back, level + 1
    return level


def _refuse_missing_data(trace: Trace, inputs: Sequence[torch.Tensor]) -> None:
    placeholders = trace.capture.graph.find_nodes(op="placeholder")
    names = [
        node.meta["state"] or node.name
        for node, each in zip(placeholders, inputs, strict=False)
        if each.is_meta
    ]
    if names:
        devices = " and ".join(sorted({str(tensor.device) for tensor in inputs}))
        raise SnugfitError(
            f"The call's tensors are on {devices}: {names[0]!r} has no data. Move the model and its inputs "
            "to one real device. Only `plan` and `estimate` take meta tensors."
        )
