"""Makes one call within its budget. It goes one decision:

guard  find an earlier trace that still holds for it
trace  failing that, capture and analyse it
plan   choose whether it runs as it is, or through a fitted graph
run
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from snugfit._call.call import Call
from snugfit._call.capture import Capture
from snugfit._errors import SnugfitError
from snugfit._graph.effects import is_differentiable
from snugfit._graph.fitted import FittedGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._journal.causes import Causes
from snugfit._journal.entry import CallEntry, Way
from snugfit._journal.journal import Journal, name_of
from snugfit._plan.choice import Chooser
from snugfit._plan.families import Families, Member
from snugfit._plan.hooks import capture_of
from snugfit._plan.ledger import Ledger
from snugfit._plan.range_choice import RangeChooser, Served
from snugfit._plan.report import Plan, describe_plan
from snugfit._plan.traces import Trace, TraceCache, function_key, key_of
from snugfit._python.interrupts import ACTIVITY, interruptible
from snugfit._python.objects import Sealed
from snugfit._run.by_modules import run_by_modules, tensors_in
from snugfit._run.locks import SharedLock
from snugfit._run.net import Net
from snugfit._run.outputs import Selecting
from snugfit._run.parts import PartRunner
from snugfit._run.retries import can_undo, undo_for
from snugfit._run.warner import CHANGED, OVERLAP, TRANSFORMED, Warner
from snugfit._sizes.conditions import CallValues, WrongGuess
from snugfit._sizes.symbols import scope_restorer, with_values
from snugfit._torch_private import allow_writes_with_gradients, is_transformed, plain_dispatch

_AFTER_OUT_OF_MEMORY, _OUT_OF_MEMORY_TRIES = 0.6, 5
_MOST_FAILED = 32
_FAILED = "snugfit failed"
_OTHER_ROOM, _OUT_OF_MEMORY = "a change in the memory that was free", "running out of memory"


class _Decision(NamedTuple):
    """How one call will run."""

    trace: Trace
    peak_bytes: int = 0
    inputs: Sequence[torch.Tensor] | None = None
    fitted: FittedGraph | None = None
    has_gap: bool = False
    in_range: "_InRange | None" = None


class _InRange(NamedTuple):
    member: Member[RangeChooser]
    served: Served


class Fitter(Sealed):
    def __init__(self, chooser: Chooser, journal: Journal) -> None:
        self._chooser, self._journal, self._causes = chooser, journal, Causes()
        self._traces, self._families = TraceCache(), Families(partial(RangeChooser, chooser))
        self._lock, self._thread, self.warner = SharedLock(), threading.local(), Warner(journal)
        self.net, self._failed = Net(self.warner.about_fault), deque[Hashable](maxlen=_MOST_FAILED)
        self._parts = PartRunner(chooser, self.net)
        chooser.tell_of_plans(journal.note_plan)

    @property
    def is_bypassed(self) -> bool:
        """Inside a trace, or a call that is already budgeted, a fitted model is the plain one."""
        return ACTIVITY.tracing or getattr(self._thread, "running", False)

    def plan(self, call: Call) -> Plan:
        return self._outermost(self._plan, call)  # type: ignore[no-any-return]

    def trace(self, call: Call) -> Trace:
        return self._outermost(lambda call, _: self._trace(call), call)  # type: ignore[no-any-return]

    def trace_first(self, call: Call) -> Trace:
        """Of the first call, which is about to be made. Unlike an example's, its sizes count as seen."""
        if (trace := self.trace(call)).capture.gap is None:
            self._families.note_first(call, trace.capture)
        return trace

    def trace_whole(self, call: Call) -> Trace:
        """Past the gaps that depend on data, if symbols can stand for those. Each count is at its largest."""
        return self._outermost(lambda call, _: self._trace_whole(call), call)  # type: ignore[no-any-return]

    def call(self, call: Call) -> Any:
        return self._outermost(partial(self._noted, self._call), call)

    def by_modules(self, call: Call, reason: str) -> Any:
        return self._outermost(partial(self._noted, partial(self._by_modules, reason=reason)), call)

    def _noted(self, run: Callable[[Call, Ledger], Any], call: Call, ledger: Ledger) -> Any:
        result, entry, journal = run(call, ledger), ledger.entry, self._journal
        if not journal.is_of_device:
            journal.budget_bytes = self._chooser.latest_budget(entry.device)
        results = tensors_in([result]) if entry.may_train and torch.is_grad_enabled() else ()
        trained = [each for each in results if each.grad_fn is not None]
        function = call.function.__wrapped__ if type(call.function) is Selecting else call.function
        journal.note_call(name_of(function), entry, trained)
        return result

    def _outermost(self, run: Callable[[Call, Ledger], Any], call: Call) -> Any:
        ledger, was_running = Ledger(), getattr(self._thread, "running", False)
        restore_scope = scope_restorer()
        try:
            return _and_restore(run, call, ledger)
        except BaseException:
            # An interrupt may have cut any of these short.
            ledger.cuda.restore()
            restore_scope()
            self._thread.running = was_running
            if not was_running:
                self._lock.leave()
            raise

    def _plan(self, call: Call, ledger: Ledger) -> Plan:
        found = self._look_up(call, ledger, will_run=False, may_guess=True)
        remarks = self._families.notes(call)
        if isinstance(found, _InRange):
            (choice, values, inputs), served = found
            fitted, doubts = self._unless_overlapping(served.corner, served.fitted, inputs)
            if fitted is not None and fitted.at_sizes is not None:
                fitted, largest = fitted.at_sizes.exactly(served.values), served.corner.values
                if limits := " and ".join(f"{name} = {largest[name]}" for name in choice.sizes.free):
                    remarks = [f"The plan serves a range of sizes, and was made for {limits}.", *remarks]
            own: Trace = choice.corner(call, values)
        else:
            own, (fitted, doubts) = found[0], self._plan_for(*found, ledger)
        limit = self._chooser.limit(own, Ledger())
        return describe_plan(own, fitted, limit, doubts, remarks, self._chooser.advice(own))

    def _plan_for(
        self, trace: Trace, inputs: Sequence[torch.Tensor] | None, ledger: Ledger
    ) -> tuple[FittedGraph | None, list[str]]:
        """With the reason, if these inputs keep a plan from running."""
        return self._unless_overlapping(trace, self._chooser.for_whole_call(trace, ledger), inputs)

    def _unless_overlapping(
        self, trace: Trace, fitted: FittedGraph | None, inputs: Sequence[torch.Tensor] | None
    ) -> tuple[FittedGraph | None, list[str]]:
        self.warner.about(trace, fitted)
        if fitted is None or inputs is None or not trace.writes_into_shared_memory(inputs):
            return fitted, []
        self.warner.unverified([OVERLAP])
        return None, [OVERLAP.text]

    def _trace(self, call: Call) -> Trace:
        with self._lock.alone():
            if found := self._traces.find(call):
                return found[0]
            return self._kept(call, *self._captured(call, Ledger()), will_run=False)[0]

    def _trace_whole(self, call: Call) -> Trace:
        if (trace := self._trace(call)).capture.gap is None:
            return trace
        with self._lock.alone():
            member = self._families.find(call, True) or self._families.add(call, trace.capture)
        return (member and member.choice.whole(call, member.values)) or trace

    def _captured(self, call: Call, ledger: Ledger) -> tuple[Capture, str]:
        """With the reason why no earlier trace serves."""
        cause = self._causes.of(function := function_key(call.function), call)
        if not self._causes and self._journal.traces:  # Another runtime has served the model so far.
            cause = "a new layout of the model's state"
        cause = cause or ("a module's first call" if ledger.is_part else "the first call")
        self._causes.remember(function, call, capture := capture_of(call))
        self._journal.note_trace(cause)
        return capture, cause

    def _call(self, call: Call, ledger: Ledger) -> Any:
        if is_transformed():
            self.warner.about_transform()
            ledger.entry.goes(Way.UNBUDGETED, TRANSFORMED)
            return call.run()
        for _ in range(_OUT_OF_MEMORY_TRIES):
            with suppress(_Retry):
                return self._attempt(call, ledger, retry=self._chooser.budget.is_auto)
            # Only now is the traceback gone, and with it the failed attempt's tensors.
            torch.cuda.empty_cache()
            self._journal.events["a call ran out of memory, and started again with a smaller plan"] += 1
            ledger.entry = ledger.entry if ledger.is_part else CallEntry()
        return self._attempt(call, ledger, retry=False)

    def _attempt(self, call: Call, ledger: Ledger, retry: bool, may_guess: bool = True) -> Any:
        has_failed = bool(self._failed) and key_of(call) in self._failed
        decision = None if has_failed else self.net.attempt(partial(self._choose, call, ledger, may_guess))
        if decision is None:
            self._failed.extend(() if has_failed else [key_of(call)])
            ledger.entry.goes(Way.UNBUDGETED, _FAILED)
            ledger.entry.may_train = True
            with self._lock.shared(), self._running():
                return call.run()
        trace, peak, _, fitted, has_gap, in_range = decision
        if has_gap:
            return self._across_gap(call, trace, ledger)
        guessing = (
            in_range.member.choice if in_range and in_range.member.choice.sizes.has_late_symbols else None
        )
        if (fitted or guessing) and trace.capture.has_side_effects and not self._lock.is_mine:
            # Side effects are replayed onto the state that was checked, so no thread may come between.
            with self._lock.alone():
                return self._attempt(call, ledger, retry, may_guess)
        if fitted and not ledger.is_part:
            self.warner.if_slow(trace, fitted, self._chooser)
        self._chooser.before_running(trace, peak, ledger)
        ledger.entry.start(trace.device, trace.differentiable)
        trace.cause = trace.cause if in_range else _OTHER_ROOM
        with suppress(WrongGuess), self._lock.shared(), self._running():
            result = _run(call, decision, retry)
            if guessing:
                self._families.note_guess(call, guessing, was_right=True)
            _note(ledger.entry, decision)
            return result
        assert guessing is not None
        self._families.note_guess(call, guessing, was_right=False)
        self._journal.events["a call's data took another path than its trace, so it started again"] += 1
        return self._attempt(call, ledger, retry, may_guess=False)

    def _choose(self, call: Call, ledger: Ledger, may_guess: bool) -> _Decision:
        found = self._look_up(call, ledger, will_run=True, may_guess=may_guess)
        if isinstance(found, _InRange):
            (corner, peak, _, fitted), own = found.served, found.member.inputs
            ledger.note(peak)
            return _Decision(
                corner, peak, own, self._unless_overlapping(corner, fitted, own)[0], False, found
            )
        trace, inputs = found
        if inputs is None or trace.capture.gap is not None:
            self.warner.about(trace)
            return _Decision(trace, has_gap=True)
        fitted, _ = self._plan_for(trace, inputs, ledger)
        peak = trace.peak_bytes if fitted is None else trace.with_overheads(fitted.peak_bytes)
        ledger.note(peak)
        return _Decision(trace, peak, inputs, fitted)

    def _look_up(
        self, call: Call, ledger: Ledger, will_run: bool, may_guess: bool
    ) -> _InRange | tuple[Trace, list[torch.Tensor] | None]:
        """A whole trace of these very sizes comes first, then one with symbols, and only then a new one."""
        with self._lock.shared():
            if (found := self._traces.find(call)) and (
                not found[0].capture.gap or self._is_ample(found[0], ledger)
            ):
                return found
            member = self._families.find(call, may_guess)
        if member and (in_range := self._in_range(call, member, ledger)):
            return in_range
        with self._lock.alone():
            if (found := found or self._traces.find(call)) and not found[0].capture.gap:
                return found
            capture, cause = (found[0].capture, "") if found else self._captured(call, ledger)
            member = self._families.add(call, capture) if may_guess and not member else None
            if member and (in_range := self._in_range(call, member, ledger)):
                self._causes.remember(function_key(call.function), call, member.choice.sizes.capture)
                return in_range
            return found or self._kept(call, capture, cause, will_run)

    def _is_ample(self, trace: Trace, ledger: Ledger) -> bool:
        """What follows a gap depends on the data, so an earlier run is trusted only with half to spare."""
        limit = self._chooser.limit(trace, ledger)
        return trace.seen_peak is not None and ledger.fits(2 * trace.seen_peak, limit)

    def _in_range(self, call: Call, member: Member[RangeChooser], ledger: Ledger) -> _InRange | None:
        if (
            ledger.is_part
            and torch.is_grad_enabled()
            and is_differentiable(member.choice.sizes.capture.graph)
        ):
            return None
        served = member.choice.choose(call, member.values, ledger)
        if failure := member.choice.failure:
            self._families.notes(call)[:] = [f"Each size is planned apart: {failure}."]
        if served and member.choice.sizes.guesses and not can_undo(served.corner, member.inputs):
            return None
        return served and _InRange(member, served)

    def _kept(
        self, call: Call, capture: Capture, cause: str, will_run: bool
    ) -> tuple[Trace, list[torch.Tensor] | None]:
        trace = Trace(call, capture=capture)
        trace.cause, inputs = cause, capture.bind(call)
        if will_run:
            _refuse_missing_data(trace, inputs or ())
            if inputs is None and trace.capture.gap is None:
                self.warner.unverified([CHANGED])
        if not any(tensor.is_meta for tensor in inputs or ()):
            self._traces.add(call, trace)
        return trace, inputs

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._thread.running = True
        try:
            yield
        finally:
            self._thread.running = False

    def _across_gap(self, call: Call, trace: Trace, ledger: Ledger) -> Any:
        is_ample = self._is_ample(trace, ledger)
        if (gap := trace.capture.gap) is None or not gap.resumable:
            return self._by_modules(call, ledger, CHANGED.text if gap is None else str(gap))
        self._chooser.before_running(trace, trace.seen_peak or 0, ledger)
        ledger.entry.start(trace.device, may_train=True)
        if is_ample:
            ledger.entry.goes(Way.AS_IT_IS)
            ledger.entry.note_graph(trace.seen_peak or 0, trace.seen_peak or 0, None)
            with self._lock.shared(), self._running():
                return call.run()
        ledger.entry.goes(Way.IN_PARTS, str(gap))
        if trace.seen_peak is not None:
            self._journal.note_trace("a graph break, past which a call is traced as it runs")
        # Until the last part has run, the model's attributes may hold tensors with no data.
        with self._lock.alone(), self._running():
            result = self._parts.run(call, trace, ledger)
            self._families.note_answers(call, trace.capture)
        return result

    def _by_modules(self, call: Call, ledger: Ledger, reason: str) -> Any:
        ledger.entry.goes(Way.BY_MODULES, reason)
        return run_by_modules(call, ledger, self._call, lambda: self.is_bypassed)


def _note(entry: CallEntry, decision: _Decision) -> None:
    trace, peak, inputs, fitted, _, in_range = decision
    if fitted is None and trace.is_in_doubt:
        entry.goes(Way.AS_IT_IS, "no plan is sure to fit")
    elif fitted is None and trace.written_inputs and trace.writes_into_shared_memory(inputs or ()):
        entry.goes(Way.AS_IT_IS, OVERLAP.text)
    entry.goes(Way.AS_IT_IS if fitted is None else Way.PLANNED)
    entry.note_graph(trace.peak_bytes, peak, fitted)
    entry.is_bound |= in_range is not None


def _run(call: Call, decision: _Decision, retry: bool) -> Any:
    """Raises `_Retry` or `WrongGuess` once all that it did has been taken back."""
    trace, peak, inputs, fitted, _, in_range = decision
    forward, values = fitted.module.forward if fitted else None, None
    if in_range is not None:
        sizes = in_range.member.choice.sizes
        forward = forward or (None if sizes.is_sure else sizes.replay)
        values = CallValues(in_range.served.values)
        values.require([*sizes.guesses, *(fitted.at_sizes.guesses if fitted and fitted.at_sizes else ())])
    is_guess = forward is not None and in_range is not None and bool(sizes.guesses)
    undo = undo_for(trace, inputs, in_python=forward is None) if retry or is_guess else None
    try:
        if forward is None or inputs is None:
            return call.run()
        with plain_dispatch(), with_values(values):
            for at in trace.new_leaves:
                inputs[at].requires_grad_()
            outputs = forward(*inputs)
            allow_writes_with_gradients(outputs)
    except WrongGuess:
        assert undo is not None
        undo()
        raise
    except torch.OutOfMemoryError:
        if undo is None or not retry:
            raise
        undo()
        trace.ceiling, trace.cause = int(peak * _AFTER_OUT_OF_MEMORY), _OUT_OF_MEMORY
        raise _Retry from None
    with with_values(values):
        return trace.capture.finish(call, outputs)


@interruptible
def _and_restore(run: Callable[[Call, Ledger], Any], call: Call, ledger: Ledger) -> Any:
    result = run(call, ledger)
    if ledger.cuda:
        ledger.cuda.resume_in_backward(tensors_in([result]) if torch.is_grad_enabled() else ())
        ledger.cuda.restore()
    return result


class _Retry(Exception):
    """The device ran out of memory before anything had changed."""


def _refuse_missing_data(trace: Trace, inputs: Sequence[torch.Tensor]) -> None:
    placeholders = trace.capture.graph.find_nodes(op="placeholder")
    names = [
        NodeInfo(node).state or node.name
        for node, each in zip(placeholders, inputs, strict=False)
        if each.is_meta
    ]
    if names:
        devices = " and ".join(sorted({str(tensor.device) for tensor in inputs}))
        raise SnugfitError(
            f"The call's tensors are on {devices}: {names[0]!r} has no data. Move the model and its inputs "
            "to one real device. Only `plan` and `estimate` take meta tensors."
        )
