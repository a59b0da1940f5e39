"""Runs a split call as `fit` runs any other: with the settings of CUDA that a budget needs, and for its
report."""

from collections.abc import Callable
from typing import Any

from snugfit.internal.planning import Journal, Ledger, Way, tensors_in
from snugfit_autoparallel._runtime.lowering import LoweredCall
from snugfit_autoparallel._runtime.room import MeshRoom


def noted(run: Callable[[], Any], lowered: LoweredCall, name: str, room: MeshRoom, journal: Journal) -> Any:
    local, ledger, flow = lowered.fitted, Ledger(), lowered.program.flow
    fitted, beside = local.fitted if local else None, room.held_bytes()
    peak = local.timeline.peak_bytes() if local else lowered.plan.peak_bytes - beside
    is_for_a_range = fitted is not None and fitted.at_sizes is not None
    if lowered.is_new:
        lowered.is_new = False
        later = "a new range of sizes" if is_for_a_range else "a new call"
        journal.note_trace(cause := later if journal.traces else "the first call")
        journal.note_plan(cause)
    try:
        ledger.cuda.prepare(flow.device, peak, is_bounded=True)
        ledger.entry.start(flow.device, flow.trains)
        result = run()
        ledger.cuda.resume_in_backward(trained := [x for x in tensors_in([result]) if x.grad_fn is not None])
    finally:
        ledger.cuda.restore()
    ledger.entry.goes(Way.PLANNED if local else Way.AS_IT_IS)
    ledger.entry.note_graph(local.trace.peak_bytes if local else peak, peak, fitted)
    ledger.entry.is_bound |= is_for_a_range
    room.note_call(peak, beside, local.trace if local else None, fitted)
    journal.note_call(name, ledger.entry, trained)
    return result
