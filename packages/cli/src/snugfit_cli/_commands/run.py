"""`snugfit run`: a model fitted to a budget, beside the same model as it is."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich.syntax import Syntax

import snugfit
from snugfit.internal.devices import hardware
from snugfit.internal.planning import Budget, Plan
from snugfit.internal.text import format_seconds, format_size, table
from snugfit_cli._analysis.measure import Run, Step, largest_error, measure
from snugfit_cli._analysis.planning import fit_call, plan_data, shapes_of, with_labels_hint
from snugfit_cli._terminal.failures import OutOfMemory, blamed_on
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Exit, Report, verdict, working
from snugfit_cli._workloads.devices import as_typed, choose_device, name_of
from snugfit_cli._workloads.workload import Workload, prepare


def run(request: Request, budget: str, pretrained: bool, show_code: bool) -> Report:
    device = choose_device(request.device, must_be_here=True)
    workload = prepare(request, device, real=True, pretrained=pretrained)
    is_pretrained = pretrained and workload.source.load is not None
    report = compare(workload, budget, show_code)
    weights = "pretrained weights" if is_pretrained else "its weights as built"
    lines = [*workload.heading(), f"On {name_of(device)}, with {weights}", "", *report.lines]
    return replace(report, data={**report.data, "pretrained": is_pretrained}, lines=lines)


def compare(workload: Workload, budget: str | None, show_code: bool) -> Report:
    """With no budget, a third of eager's peak; or the least, where small sizes do not allow a third."""
    plain = Step(workload, workload.model, workload.inputs(workload.device))
    eager, budgets = None, [budget or "min"]
    if budget is None:
        eager = _eagerly(plain)
        budgets.insert(0, as_typed(max(eager.peak_bytes // 3, 1)))
    start = time.perf_counter()
    budget, fitted_model, plan = _planned(plain, budgets)
    line = f"model = {fit_call(budget, workload.request.outputs)}"
    lines: list[Any] = [f"{line}  # planned in {time.perf_counter() - start:.1f} s", "", str(plan), ""]
    lines += [Syntax(plan.code, "python", background_color="default")] if show_code else []
    # First, so that a failure of the plain model, perhaps for want of memory, cannot disturb it.
    with (
        working("Running it fitted"),
        blamed_on(f"Running {workload.request.model} on {shapes_of(plain.arguments)}"),
    ):
        fitted = measure(replace(plain, function=fitted_model))
    note = None
    if eager is None:
        eager, note = _eagerly_if_possible(plain, plan)
    errors = {
        "largest error": eager and largest_error(fitted.results, eager.results),
        "gradients' error": eager and largest_error(fitted.gradients, eager.gradients),
    }
    lines += _table(eager, fitted, errors) + ([note] if note else [])
    limit = Budget.parse(budget).fixed_bytes
    code = Exit.OVER_BUDGET if limit is not None and fitted.peak_bytes > limit else Exit.FITS
    if code is Exit.OVER_BUDGET:
        lines.append(verdict(f"The fitted run went over its budget of {budget}.", code))
    data = {
        **workload.data(),
        "budget": budget,
        "line": line,
        "plan": plan_data(plan),
        "eager": eager and {"peak_bytes": eager.peak_bytes, "seconds": eager.seconds},
        "fitted": {"peak_bytes": fitted.peak_bytes, "seconds": fitted.seconds},
        "within_budget": code is Exit.FITS,
        "results": _error_data(errors["largest error"]),
        "gradients": _error_data(errors["gradients' error"]),
        "notes": [note] if note else [],
    }
    return Report(data, lines, code, plan._picture)


def _planned(plain: Step, budgets: Sequence[str]) -> tuple[str, Any, Plan]:
    workload, (args, kwargs) = plain.workload, plain.arguments
    fitted = snugfit.fit(workload.model, budgets[0], outputs=workload.request.outputs)
    try:
        with working("Planning"), workload.grad_mode():
            return budgets[0], fitted, fitted.plan(*args, **kwargs)
    except snugfit.SnugfitError as error:
        if not isinstance(error, snugfit.BudgetError) or len(budgets) == 1:
            raise with_labels_hint(error, workload) from None
    return _planned(plain, budgets[1:])


def _eagerly(plain: Step) -> Run:
    doing = f"Running {plain.workload.request.model} on {shapes_of(plain.arguments)}"
    with working("Running it as it is"), blamed_on(doing):
        return measure(plain)


def _eagerly_if_possible(plain: Step, plan: Plan) -> tuple[Run | None, str | None]:
    device, needs = plain.workload.device, format_size(plan.eager_peak_bytes)
    # A host that runs out does not raise an error: the system ends the process.
    if device.type == "cpu" and plan.eager_peak_bytes > (free := hardware(device).free_bytes()):
        return None, f"Eager was not run: it would need {needs}, and {format_size(free)} is free."
    try:
        return _eagerly(plain), None
    except OutOfMemory:
        return None, f"Eager ran out of memory. It needs about {needs}."


def _table(eager: Run | None, fitted: Run, errors: dict[str, Any]) -> list[str]:
    rows = [("measured", "eager", "fitted", "fitted / eager")]
    for label, name, text in (
        ("peak memory", "peak_bytes", format_size),
        ("time", "seconds", format_seconds),
    ):
        ours, theirs = getattr(fitted, name), getattr(eager, name, None)
        ratio = f"{ours / theirs:.2f}" if theirs else ""
        rows.append((label, "none" if theirs is None else text(theirs), text(ours), ratio))
    known = {label: each for label, each in errors.items() if each}
    lines = table([*rows, *((label, "", f"{each[0]:.1e}", "") for label, each in known.items())], "<>>>")
    scales = ["" for _ in rows] + [f"  in values of up to {scale:.3g}" for _, scale in known.values()]
    return [line + scale for line, scale in zip(lines, scales, strict=True)]


def _error_data(error: Any) -> dict[str, float | str] | None:
    """JSON has no number for NaN or infinity."""
    if not error:
        return None
    values = (each if math.isfinite(each) else str(each) for each in error)
    return dict(zip(("largest_error", "largest_value"), values, strict=True))
