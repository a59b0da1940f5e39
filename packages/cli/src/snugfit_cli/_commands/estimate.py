"""`snugfit estimate`: will it fit, what takes the memory, and what would help."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from snugfit.internal.planning import Trace, picture_of
from snugfit.internal.text import PeakTensor, format_size, placement_table, table
from snugfit_cli._analysis.advice import Advice, Adviser
from snugfit_cli._analysis.needs import OPTIMIZERS, Needs, needs_of
from snugfit_cli._analysis.planning import trace_of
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
from snugfit_cli._workloads.workload import Workload, prepare

_TENSORS_SHOWN = 5
_HELPS = {True: "helps", False: "does not help", None: "may help"}


@on_the_named_card
def estimate(request: Request, device_memory: str | None, check: bool | None) -> Report:
    device = choose_device(request.device, is_card=device_memory is not None)
    capacity = capacity_of(device, device_memory)
    workload = prepare(request, device)
    with working("Tracing"):
        trace = trace_of(workload, request.outputs)
        needs = needs_of(workload, trace)
        picture = picture_of(trace)
    word, code, sentence = _verdict(needs, capacity, trace)
    advice = [] if word in ("fits", "unknown") else Adviser(workload, trace, needs, capacity, check).advise()
    tensors = list(picture.tensors)[:_TENSORS_SHOWN]
    lines = [
        *workload.heading(),
        f"On {capacity.description}",
        *card_lines(device),
        "",
        *table(_items(workload, needs), "<><"),
        "",
        *_largest(tensors),
        *(f"Incomplete: {note}." for note in trace.unverified),
        verdict(sentence, code),
        *(line for each in advice for line in _advice_lines(each)),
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
    }
    planned = (replace(x.plan._picture, placements=tuple(x.placements)) for x in advice if x.plan)
    shown = next(planned, picture)
    figures = [("weights", needs.weight_bytes), ("optimizer state", needs.optimizer_bytes)]
    notes = (sentence, *(f"Incomplete: {note}." for note in trace.unverified))
    shown = replace(shown, figures=tuple(each for each in figures if each[1]), notes=(*notes, *shown.notes))
    return Report(data, lines, code, shown)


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
    if optimizer := OPTIMIZERS.get(workload.request.optimizer):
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
