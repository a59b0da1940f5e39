"""Makes one call within its budget: as it is if it fits, otherwise through a fitted graph."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._call.capture import ACTIVITY
from snugfit._call.interrupts import interruptible
from snugfit._call.objects import Sealed
from snugfit._errors import SnugfitError, SnugfitWarning
from snugfit._fit.by_modules import run_by_modules, tensors_in
from snugfit._fit.choice import Chooser, Share
from snugfit._fit.envelopes import Envelopes
from snugfit._fit.locks import SharedLock
from snugfit._fit.net import Net
from snugfit._fit.plan import Plan, describe_plan
from snugfit._fit.retries import undo_for
from snugfit._fit.traces import Analysed, Trace, TraceCache, key_of
from snugfit._graph.facts import FittedGraph
from snugfit._graph.infer import plain_dispatch
from snugfit._torch_private import allow_writes_with_gradients, is_transformed

_AFTER_OUT_OF_MEMORY, _OUT_OF_MEMORY_TRIES = 0.6, 5
_OVERLAP = "the call writes into a tensor that shares memory with another of its inputs"


class _Way(NamedTuple):
    """How one call will run."""

    trace: Trace
    peak_bytes: int = 0
    inputs: Sequence[torch.Tensor] | None = None
    fitted: FittedGraph | None = None
    has_gap: bool = False


class Fitter(Sealed):
    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._traces, self._envelopes = TraceCache(), Envelopes()
        self._lock, self._thread, self._warned = SharedLock(), threading.local(), set[str]()
        self.net, self._failed = Net(self._warn_once), set[Hashable]()

    @property
    def is_bypassed(self) -> bool:
        """Inside a trace, or a call that is already budgeted, a fitted model is the plain one."""
        return ACTIVITY.tracing or getattr(self._thread, "running", False)

    def plan(self, call: Call) -> Plan:
        return self._outermost(self._plan, call)  # type: ignore[no-any-return]

    def trace(self, call: Call) -> Trace:
        return self._outermost(lambda call, _: self._trace(call)[0], call)  # type: ignore[no-any-return]

    def call(self, call: Call) -> Any:
        return self._outermost(self._call, call)

    def by_modules(self, call: Call) -> Any:
        return self._outermost(self._by_modules, call)

    def _outermost(self, run: Callable[[Call, Share], Any], call: Call) -> Any:
        share, was_running = Share(), getattr(self._thread, "running", False)
        try:
            return _and_restore(run, call, share)
        except BaseException:
            # An interrupt may have cut any of these short.
            share.cuda.restore()
            self._thread.running = was_running
            if not was_running:
                self._lock.leave()
            raise

    def _plan(self, call: Call, share: Share) -> Plan:
        trace, inputs = self._trace(call)
        self._warn_about(trace)
        fitted, doubts = self._plan_for(trace, inputs, share)
        return describe_plan(trace, fitted, self._chooser.limit(trace, Share()), doubts)

    def _plan_for(
        self, trace: Trace, inputs: Sequence[torch.Tensor] | None, share: Share
    ) -> tuple[FittedGraph | None, list[str]]:
        """With the reason, if these inputs keep a plan from running."""
        fitted = self._chooser.for_call(trace, share)
        self._warn_about(trace, fitted)
        if fitted is None or inputs is None or not trace.writes_into_shared_memory(inputs):
            return fitted, []
        self.warn_unverified(_OVERLAP)
        return None, [_OVERLAP]

    def _trace(self, call: Call) -> tuple[Trace, list[torch.Tensor] | None]:
        with self._lock.alone():
            if found := self._traces.find(call):
                return found
            trace = Trace(call)
            inputs = trace.capture.bind(call)
            if not any(tensor.is_meta for tensor in inputs or ()):
                self._traces.add(call, trace)
        return trace, inputs

    def _call(self, call: Call, share: Share) -> Any:
        if is_transformed():
            self._warn_once(
                "The model runs as it is, with no budget, inside a torch.func transform or a dual level."
            )
            return call.run()
        for _ in range(_OUT_OF_MEMORY_TRIES):
            with suppress(_Retry):
                return self._attempt(call, share, retry=self._chooser.budget.is_auto)
            # Only now is the traceback gone, and with it the failed attempt's tensors.
            torch.cuda.empty_cache()
        return self._attempt(call, share, retry=False)

    def _attempt(self, call: Call, share: Share, retry: bool) -> Any:
        has_failed = bool(self._failed) and key_of(call) in self._failed
        way = None if has_failed else self.net.attempt(partial(self._choose, call, share))
        if way is None:
            self._failed.add(key_of(call))
            with self._lock.shared(), self._running():
                return call.run()
        trace, peak, inputs, fitted, has_gap = way
        if has_gap:
            return self._across_gap(call, trace, share)
        if fitted is not None and trace.capture.has_side_effects and not self._lock.is_mine:
            # Side effects are replayed onto the state that was checked, so no thread may come between.
            with self._lock.alone():
                return self._attempt(call, share, retry)
        self._chooser.before_running(trace, peak, share)
        with self._lock.shared(), self._running():
            undo = undo_for(trace, inputs, in_python=fitted is None) if retry else None
            try:
                if fitted is None or inputs is None:
                    return call.run()
                with plain_dispatch():
                    outputs = fitted.module.forward(*inputs)
                    allow_writes_with_gradients(outputs)
            except torch.OutOfMemoryError:
                if undo is None:
                    raise
                undo()
                trace.ceiling = int(peak * _AFTER_OUT_OF_MEMORY)
                raise _Retry from None
            return trace.capture.finish(call, outputs)

    def _choose(self, call: Call, share: Share) -> _Way:
        with self._lock.shared():
            found = self._traces.find(call)
            if found is None and (like := self._known_to_fit(call, share)):
                return _Way(*like)
        trace, inputs = found or self._trace_anew(call, share)
        self._warn_about(trace)
        if inputs is None or trace.capture.gap is not None:
            return _Way(trace, has_gap=True)
        fitted, _ = self._plan_for(trace, inputs, share)
        peak = trace.peak_bytes if fitted is None else trace.with_overheads(fitted.peak_bytes)
        share.note(peak)
        return _Way(trace, peak, inputs, fitted)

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
    def _running(self) -> Iterator[None]:
        self._thread.running = True
        try:
            yield
        finally:
            self._thread.running = False

    def _across_gap(self, call: Call, trace: Trace, share: Share) -> Any:
        gap, limit = trace.capture.gap, self._chooser.limit(trace, share)
        if gap is None or not gap.resumable:
            return self._by_modules(call, share)
        self._chooser.before_running(trace, trace.seen_peak or 0, share)
        # What comes after a gap depends on the data, so an earlier run is trusted only with much to spare.
        if trace.seen_peak is not None and share.fits(2 * trace.seen_peak, limit):
            with self._lock.shared(), self._running():
                return call.run()
        before, seen, saved = share.held_bytes, [0], 0

        def choose(graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int) -> FittedGraph | None:
            nonlocal saved
            part, share.held_bytes = Analysed(graph), before + held
            seen.append(held + saved + part.peak_bytes)
            saved += part.facts.step.saved_bytes if part.facts.step else 0
            fitted = self._chooser.for_part(part, share)
            fitted = None if part.writes_into_shared_memory(inputs) else fitted
            share.note((fitted or part).peak_bytes)
            self._chooser.before_running(part, seen[-1], share)
            return fitted

        def run_part(graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int) -> Any:
            if (fitted := self.net.attempt(partial(choose, graph, inputs, held))) is None:
                return fx.GraphModule(torch.nn.Module(), graph, "Part").forward(*inputs)
            with plain_dispatch():
                return fitted.module.forward(*inputs)

        # Until the last part has run, the model's attributes may hold tensors with no data.
        with self._lock.alone(), self._running():
            result = trace.capture.run_in_parts(call, run_part)
        trace.seen_peak = max(seen)
        return result

    def _by_modules(self, call: Call, share: Share) -> Any:
        return run_by_modules(call, share, self._call, lambda: self.is_bypassed)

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


@interruptible
def _and_restore(run: Callable[[Call, Share], Any], call: Call, share: Share) -> Any:
    result = run(call, share)
    if share.cuda:
        share.cuda.resume_in_backward(tensors_in([result]) if torch.is_grad_enabled() else ())
        share.cuda.restore()
    return result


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
