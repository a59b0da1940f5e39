"""`snugfit estimate`: will it fit, what takes the memory, and what would help."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from snugfit import BudgetError, SnugfitError
from snugfit.internal.planning import Trace, picture_of
from snugfit.internal.text import PeakTensor, format_seconds, format_size, placement_table, table
from snugfit.plugin import ModelSource
from snugfit_cli._analysis.advice import Advice, Adviser
from snugfit_cli._analysis.needs import Needs, needs_of, optimizer_of
from snugfit_cli._analysis.planning import trace_of
from snugfit_cli._predict.comparison import Comparison, placements_of
from snugfit_cli._predict.ways import Ways, limits_of
from snugfit_cli._terminal.failures import short_path
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Exit, Report, verdict, working
from snugfit_cli._workloads.devices import (
    Capacity,
    capacity_of,
    card_data,
    card_lines,
    choose_device,
    on_the_named_card,
)
from snugfit_cli._workloads.workload import Workload, prepare, source_of

_TENSORS_SHOWN = 5
# With fewer layers to leave out, the whole model is traced and planned in seconds.
_DEEP = 12
_HELPS = {True: "helps", False: "does not help", None: "may help"}


@on_the_named_card
def estimate(
    request: Request, device_memory: str | None, host_memory: str | None, check: bool | None, draws: bool
) -> Report:
    """A page that it `draws` shows every layer, so that takes a trace of the whole model."""
    device = choose_device(request.device, is_card=device_memory is not None)
    capacity, source = capacity_of(device, device_memory), source_of(request)
    limits = limits_of(capacity, device, host_memory)
    ways = Ways(prepare(request, device, source=source, short=True), limits) if source.code else None
    with working("Tracing"):
        workload, trace = _traced(request, device, source, ways, is_exact=bool(check) or draws)
        needs = needs_of(workload, trace)
        if ways and ways.others:
            weights = sum(each.state.weight_bytes + each.state.buffer_bytes for each in ways.others)
            needs = needs.beside(weights, max(each.costs.eager_bytes for each in ways.others))
        picture = picture_of(trace)
    word, code, sentence = _verdict(needs, capacity, trace)
    advice, compared, more = list[Advice](), None, list[str]()
    if word not in ("fits", "unknown"):
        advice, compared, more = _advise(Adviser(workload, trace, needs, capacity, check), ways)
    tensors = list(picture.tensors)[:_TENSORS_SHOWN]
    lines = [
        *workload.heading(),
        f"On {capacity.description}",
        *card_lines(device),
        "",
        *table(_items(workload, needs), "<><"),
        "",
        *_shortened(workload),
        *_largest(tensors),
        *(f"Incomplete: {note}." for note in trace.unverified),
        verdict(sentence, code),
        *more,
    ]
    data = {
        **workload.data(),
        "card": card_data(device),
        "verdict": word,
        "available_bytes": capacity.available_bytes,
        **needs.data(),
        "verified": not trace.unverified,
        "notes": trace.unverified,
        "tensors": [_tensor_data(each) for each in tensors],
        "advice": list(map(_advice_data, advice)),
        "shortened": bool(workload.skipped_layers),
        **(compared.data() if compared else {"ways": [], "call": None}),
    }
    planned = (replace(x.plan._picture, placements=tuple(x.placements)) for x in advice if x.plan)
    shown = replace(next(planned, picture), device_budget_bytes=capacity.available_bytes)
    figures = [("weights", needs.weight_bytes), ("optimizer state", needs.optimizer_bytes)]
    notes = (sentence, *(f"Incomplete: {note}." for note in trace.unverified))
    shown = replace(shown, figures=tuple(each for each in figures if each[1]), notes=(*notes, *shown.notes))
    return Report(data, lines, code, shown)


def _traced(
    request: Request, device: torch.device, source: ModelSource, ways: Ways | None, is_exact: bool
) -> tuple[Workload, Trace]:
    if ways and ways.asked.skipped_layers >= _DEEP and not is_exact:
        with suppress(SnugfitError):  # The whole model's trace then says what is wrong, if anything is.
            if ways.asked.advised_outputs == request.outputs:
                return ways.traced(request)
            if (trace := trace_of(ways.asked, request.outputs)).capture.gap is None:
                return ways.asked, trace
    workload = prepare(request, device, source=source)
    return workload, trace_of(workload, request.outputs)


def _advise(adviser: Adviser, ways: Ways | None) -> tuple[list[Advice], Comparison | None, list[str]]:
    """With the lines to print. Where it would take long to plan, or needs set-up, the ways take its place."""
    workload, request = adviser.workload, adviser.workload.request
    is_predicted = (
        workload.skipped_layers or request.lora or request.quantise != "none" or workload.source.others
    )
    advice = (replace(adviser, check=False) if is_predicted else adviser).advise()
    lines = [line for each in advice for line in _advice_lines(each)]
    if ways is None or (advice[0].helps and not is_predicted):
        return advice, None, lines
    try:
        compared = Comparison.of(ways)
    except SnugfitError as error:
        return advice, None, [*lines, "", str(error)]
    if is_predicted and (layout := compared.asked.layout):
        lever = "fit" if layout.is_resident else "offload"
        known: Any = {"helps": True, "reason": "Predicted.", "placements": placements_of(compared.asked)}
        advice = [replace(each, **known) if each.lever == lever and each.line else each for each in advice]
    checked = [_checked(compared)] if adviser.check and compared.chosen else []
    lines = [*([] if is_predicted else lines), "", *compared.lines(), "", *compared.conclusion(), *checked]
    return advice, compared, lines


def _checked(compared: Comparison) -> str:
    try:
        plan = compared.plan()
    except BudgetError as error:
        return f"The planner does not bear this out. {error}"
    figures = f"{format_size(plan.peak_bytes)}, and {format_seconds(plan.seconds)} for the call alone"
    return f"Checked by planning the whole model: its activations take {figures}."


def _shortened(workload: Workload) -> list[str]:
    traced, every = len(workload.repeats), sum(workload.repeats.values())
    note = f"These are predicted from {traced} of its {every} layers. --check traces and plans all of them."
    others = f"The figures include its {', '.join(workload.source.others)}. These tensors are the denoiser's."
    notes = [note] * bool(workload.skipped_layers) + [others] * bool(workload.source.others)
    return [*notes, ""] if notes else []


def _verdict(needs: Needs, capacity: Capacity, trace: Trace) -> tuple[str, Exit, str]:
    is_whole = trace.capture.gap is None
    figures = f"{'' if is_whole else 'at least '}{format_size(needs.total_bytes)}"
    figures = f"it needs {figures}, and there is {format_size(capacity.available_bytes)}"
    if needs.total_bytes > capacity.available_bytes:
        return "too large", Exit.OVER_BUDGET, f"It does not fit: {figures}."
    if not is_whole:
        advice = "`snugfit run` measures the whole call."
        return "unknown", Exit.UNKNOWN, f"It cannot be told whether it fits: {figures}. {advice}"
    if needs.total_bytes - needs.resident_bytes > capacity.budget_beside(needs.resident_bytes):
        return "tight", Exit.UNKNOWN, f"It is tight: {figures}. Fragmentation may take the rest."
    return "fits", Exit.FITS, f"It fits as it is: {figures}."


def _items(workload: Workload, needs: Needs) -> list[tuple[str, str, str]]:
    train = workload.request.train
    rows = [("weights", needs.weight_bytes, ""), ("inputs", needs.input_bytes, "")]
    rows.append(("activations", needs.activation_bytes, "" if train else "at their peak, with the results"))
    rows += [("gradients", needs.gradient_bytes, "")] if train else []
    if optimizer := optimizer_of(workload):
        rows.append(("optimizer state", needs.optimizer_bytes, optimizer.label))
        rows += [("optimizer step", needs.update_bytes, "its temporaries")] if needs.update_bytes else []
    is_sum = needs.total_bytes >= sum(size for _, size, _ in rows)
    rows.append(("peak", needs.total_bytes, "" if is_sum else "less than the sum: not all are alive at once"))
    return [(name, format_size(size), note) for name, size, note in rows]


def _largest(tensors: Sequence[PeakTensor]) -> list[str]:
    rows = [
        (
            format_size(each.nbytes),
            f"{each.dtype}{list(each.shape)}",
            each.module or "the top level",
            short_path(each.source),
        )
        for each in tensors
    ]
    return ["Largest tensors at the peak", *table(rows, "><<<"), ""] if rows else []


def _tensor_data(tensor: PeakTensor) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "bytes": tensor.nbytes,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "module": tensor.module,
        "source": tensor.source,
    }


def _advice_data(advice: Advice) -> dict[str, Any]:
    data = {name: value for name, value in vars(advice).items() if name != "plan"}
    return data | {"placements": list(map(asdict, advice.placements))}


def _advice_lines(advice: Advice) -> list[str]:
    lines = ["", f"{advice.lever} {_HELPS[advice.helps]}. {advice.reason}"]
    lines += [f"  {advice.line}"] if advice.line else []
    return [*lines, "", *placement_table(advice.placements)] if advice.placements else lines
