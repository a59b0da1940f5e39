"""Makes one call within its budget: as it is if it fits, otherwise through a fitted graph."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._call.capture import ACTIVITY
from snugfit._call.objects import Sealed
from snugfit._call.patches import MODULE_CALLS
from snugfit._errors import BudgetError, SnugfitError, SnugfitWarning
from snugfit._fit.budgets import Budget
from snugfit._fit.envelopes import Envelopes
from snugfit._fit.locks import SharedLock
from snugfit._fit.plan import Plan, describe_plan
from snugfit._fit.plans import Plans
from snugfit._fit.traces import Analysed, Trace, TraceCache, unverified_because
from snugfit._graph.facts import FittedGraph
from snugfit._graph.infer import plain_dispatch
from snugfit._graph.values import instances
from snugfit._sizes import format_size

_NEAR_MINIMUM, _AFTER_OUT_OF_MEMORY, _WORTH_PLANNING_AGAIN = 1.02, 0.7, 1.5
_OUT_OF_MEMORY_TRIES = 4


@dataclass
class Share:
    """What one part of a longer call may use."""

    held_bytes: int = 0
    """What earlier parts returned and is still alive."""
    high_water_bytes: int = 0
    """The most that any part has needed. Under "min" there is no gain in staying below that."""
    returned: weakref.WeakKeyDictionary[Any, int] = field(default_factory=weakref.WeakKeyDictionary)


class Fitter(Sealed):
    def __init__(self, budget: Budget, fuse: bool | None, compile: bool) -> None:
        self._budget, self._always = budget, fuse is True or compile
        self._traces, self._envelopes, self._plans = (
            TraceCache(),
            Envelopes(),
            Plans(fuse is not False, compile),
        )
        self._lock, self._thread, self._warned = SharedLock(), threading.local(), set[str]()

    @property
    def is_bypassed(self) -> bool:
        """Inside a trace, or a call that is already budgeted, a fitted model is the plain one."""
        return ACTIVITY.tracing or getattr(self._thread, "running", False)

    def plan(self, call: Call) -> Plan:
        trace = self.trace(call)
        for reason in unverified_because(trace.capture.gap, trace.facts):
            self._warn(reason)
        budget = self._limit(trace, Share())
        return describe_plan(trace, self._fitted(trace, budget, Share()), budget)

    def trace(self, call: Call) -> Trace:
        with self._lock.alone():
            if found := self._traces.find(call):
                return found[0]
            trace = Trace(call)
            if not any(tensor.is_meta for tensor in trace.capture.bind(call) or ()):
                self._traces.add(call, trace)
        return trace

    def call(self, call: Call, share: Share | None = None) -> Any:
        share = share or Share()
        for _ in range(_OUT_OF_MEMORY_TRIES):
            try:
                return self._attempt(call, share)
            except _Retry:
                torch.cuda.empty_cache()
        return self._attempt(call, share, retry=False)

    def _attempt(self, call: Call, share: Share, retry: bool = True) -> Any:
        with self._lock.shared():
            found = self._traces.find(call)
            if found is None and not self._always and (like := self._envelopes.around(call)):
                if like[0].ceiling is None and self._fits(like[1], self._limit(like[0], share), share):
                    with self._running(like[0], like[1], retry):
                        return call.run()
        trace, inputs = found or self._trace_anew(call, share)
        for reason in unverified_because(trace.capture.gap, trace.facts):
            self._warn(reason)
        if inputs is None or trace.capture.gap is not None:
            return self._across_gap(call, trace, share)
        fitted = self._fitted(trace, self._limit(trace, share), share)
        peak = trace.peak_bytes if fitted is None else trace.with_overheads(fitted.peak_bytes)
        share.high_water_bytes = max(share.high_water_bytes, share.held_bytes + peak)
        with self._lock.shared(), self._running(trace, peak, retry, in_python=fitted is None):
            if fitted is None:
                return call.run()
            with plain_dispatch():
                outputs = fitted.module.forward(*inputs)
            return trace.capture.finish(call, outputs)

    def _trace_anew(self, call: Call, share: Share) -> tuple[Trace, list[torch.Tensor] | None]:
        with self._lock.alone():
            if found := self._traces.find(call):
                return found
            trace = Trace(call)
            inputs = trace.capture.bind(call)
            _refuse_missing_data(trace, inputs or ())
            if inputs is None and trace.capture.gap is None:
                self._warn("the model's state changed while it was traced")
            self._traces.add(call, trace)
            budget = self._limit(trace, share)
            if trace.capture.gap is None and not self._always and self._fits(trace.peak_bytes, budget, share):
                self._envelopes.add(call, trace, share.high_water_bytes if budget is None else budget)
            return trace, inputs

    @contextmanager
    def _running(self, trace: Trace, peak: int, retry: bool, in_python: bool = True) -> Iterator[None]:
        self._thread.running = True
        try:
            yield
        except torch.OutOfMemoryError:
            # A graph makes its side effects after it ends; the model's own Python makes them as it goes.
            half_done = in_python and (trace.capture.has_side_effects or trace.differentiable)
            if not (retry and self._budget.is_auto and trace.is_repeatable) or half_done:
                raise
            trace.ceiling = int(peak * _AFTER_OUT_OF_MEMORY)
            raise _Retry from None
        finally:
            self._thread.running = False

    def _limit(self, source: Analysed, share: Share) -> int | None:
        budget = self._budget.on(source.device)
        if budget is None or self._budget.is_auto:
            ceiling = getattr(source, "ceiling", None)
            return budget if budget is None or ceiling is None else min(budget, ceiling)
        return budget - share.held_bytes

    @staticmethod
    def _fits(peak: int, budget: int | None, share: Share) -> bool:
        return peak <= (share.high_water_bytes - share.held_bytes if budget is None else budget)

    def _fitted(self, trace: Trace, budget: int | None, share: Share) -> FittedGraph | None:
        """None where the model runs as it is."""
        fits = self._fits(trace.peak_bytes, budget, share)
        if trace.differentiable:
            return self._for_training(trace, budget, fits)
        if fits and not self._always:
            return None
        if trace.plan is None or not self._still_serves(trace, budget):
            trace.plan = budget, self._plan_or_refuse(trace, budget, share)
        fitted = trace.plan[1]
        gains_nothing = (
            budget is None and trace.peak_bytes <= trace.with_overheads(fitted.peak_bytes) * _NEAR_MINIMUM
        )
        return None if gains_nothing and not self._always else fitted

    def _still_serves(self, trace: Trace, budget: int | None) -> bool:
        """What is free changes a little from call to call, which is no reason to plan again."""
        assert trace.plan is not None
        then, fitted = trace.plan
        if then is None or budget is None:
            return then is budget
        return trace.with_overheads(fitted.peak_bytes) <= budget <= then * _WORTH_PLANNING_AGAIN

    def _plan_or_refuse(self, trace: Trace, budget: int | None, share: Share) -> FittedGraph:
        try:
            if budget is None:
                return self._plans.get(trace, None)
            if trace.with_overheads(0) <= budget:
                return self._plans.get(trace, budget - trace.capture.constant_bytes)
            least, details = self._plans.get(trace, None).peak_bytes, ""
        except BudgetError as error:
            least, details = error.minimum_bytes or 0, f"\n{error}"
        minimum = min(trace.with_overheads(least), trace.peak_bytes if not self._always else 1 << 62)
        raise self._refusal(budget, minimum, trace.peak_bytes, share, details)

    def _refusal(
        self, budget: int | None, minimum: int, eager: int, share: Share, details: str
    ) -> BudgetError:
        held = 0 if self._budget.is_auto else share.held_bytes
        given = f"{format_size((budget or 0) + held)}{' that is free' * self._budget.is_auto}"
        return BudgetError(
            f"The call does not fit in {given}. The smallest budget that works is {format_size(minimum + held)} "
            f"({minimum + held:,} bytes); as it is, it needs {format_size(eager + held)}.{self._budget.hint}{details}",
            minimum_bytes=minimum + held,
        )

    def _for_training(self, trace: Trace, budget: int | None, fits: bool) -> None:
        advice = (
            "Only calls that need no gradients are chunked: for inference, call it under torch.no_grad()."
        )
        if budget is None:
            self._warn_once(f"The model runs as it is. {advice}")
        elif not fits:
            raise self._refusal(budget, trace.peak_bytes, trace.peak_bytes, Share(), f"\n{advice}")

    def _across_gap(self, call: Call, trace: Trace, share: Share) -> Any:
        gap, budget = trace.capture.gap, self._limit(trace, share)
        if gap is None or not gap.resumable:
            return self.by_modules(call, share)
        # What comes after a gap depends on the data, so an earlier run is trusted only with much to spare.
        if (
            trace.seen_peak is not None
            and not self._always
            and self._fits(2 * trace.seen_peak, budget, share)
        ):
            with self._lock.shared(), self._running(trace, 0, retry=False):
                return call.run()
        before, seen = share.held_bytes, [0]

        def run_part(
            graph: fx.Graph, inputs: Sequence[torch.Tensor], held_bytes: int
        ) -> Sequence[torch.Tensor]:
            part, share.held_bytes = Analysed(graph), before + held_bytes
            seen.append(held_bytes + part.peak_bytes)
            return self._run_part(part, inputs, share)

        with self._lock.shared(), self._running(trace, 0, retry=False):
            result = trace.capture.run_in_parts(call, run_part)
        trace.seen_peak = max(seen)
        return result

    def _run_part(
        self, part: Analysed, inputs: Sequence[torch.Tensor], share: Share
    ) -> Sequence[torch.Tensor]:
        budget, peak = self._limit(part, share), part.peak_bytes
        if part.differentiable or self._fits(peak, budget, share):
            outputs = fx.GraphModule(torch.nn.Module(), part.graph, "Part")(*inputs)
        else:
            try:
                fitted = self._plans.get(part, budget and max(budget, 1))
            except BudgetError as error:
                after = "\nThat is for the call so far: it has a gap, and what follows may need more."
                raise self._refusal(
                    budget, error.minimum_bytes or 0, peak, share, f"\n{error}{after}"
                ) from None
            with plain_dispatch():
                outputs, peak = fitted.module.forward(*inputs), fitted.peak_bytes
        share.high_water_bytes = max(share.high_water_bytes, share.held_bytes + peak)
        return outputs  # type: ignore[no-any-return]

    def by_modules(self, call: Call, share: Share | None = None) -> Any:
        """Runs the call's own Python as it is, and each module that it calls within what is left."""
        share, outermost = share or Share(), [getattr(call.function, "__wrapped__", call.function)]
        before = share.held_bytes - sum(share.returned.values())

        def enter(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if outermost and module is outermost.pop():
                return original(module, *args, **kwargs)
            inner = Call(module, args, kwargs)
            share.held_bytes = before + sum(share.returned.values())
            with MODULE_CALLS.handled_by(None):
                result = self.call(inner, share)
            given = {
                id(tensor.untyped_storage()) for tensor in inner.tensors if tensor.layout is torch.strided
            }
            for tensor in instances(result, torch.Tensor):
                if tensor.layout is torch.strided and id(storage := tensor.untyped_storage()) not in given:
                    share.returned[storage] = storage.nbytes()
            return result

        with MODULE_CALLS.handled_by(enter):
            return call.run()

    def _warn(self, reason: str) -> None:
        self._warn_once(f"The budget is unverified: {reason}. The parts that can be traced are fitted.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, SnugfitWarning, stacklevel=2)


class _Retry(Exception):
    """The device ran out of memory before anything had changed."""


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
            f"The call's tensors are on {devices}: {names[0]!r} has no data. Move the model and its inputs to "
            "one real device. Only `plan` and `estimate` take meta tensors."
        )
