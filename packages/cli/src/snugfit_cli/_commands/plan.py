"""`snugfit plan`: how a call would run within a budget."""

from dataclasses import replace
from typing import Any

from snugfit import BudgetError
from snugfit.internal.planning import Plan, plan_of
from snugfit.internal.text import format_size, placement_table
from snugfit_cli._analysis.needs import needs_of
from snugfit_cli._analysis.planning import fit_call, plan_data, trace_of
from snugfit_cli._predict.comparison import Comparison, name_of, placements_of
from snugfit_cli._predict.state import state_of
from snugfit_cli._predict.ways import Ways, limits_of
from snugfit_cli._terminal.options import Request, check_one_question
from snugfit_cli._terminal.output import Report, working
from snugfit_cli._workloads.devices import (
    Capacity,
    as_typed,
    capacity_of,
    card_data,
    card_lines,
    choose_device,
    on_the_named_card,
)
from snugfit_cli._workloads.workload import prepare, source_of


@on_the_named_card
def plan(
    request: Request,
    budget: str,
    device_memory: str | None,
    host_memory: str | None,
    show_code: bool,
    draws: bool,
) -> Report:
    check_one_question(budget != "auto", device_memory, host_memory)
    device = choose_device(request.device, is_card=device_memory is not None)
    capacity = capacity_of(device, device_memory) if budget == "auto" else None
    source = source_of(request)
    if capacity is not None and source.code is not None:
        short = prepare(request, device, source=source, short=True)
        needs_set_up = request.lora or request.quantise != "none" or source.others
        state = state_of(short, request.optimizer)
        if needs_set_up or state.resident_bytes + state.resident_step_bytes > capacity.budget_beside(0):
            ways = Ways(short, limits_of(capacity, device, host_memory))
            return _for_the_card(Comparison.of(ways), capacity, show_code, draws)
    workload = prepare(request, device, source=source)
    with working("Tracing"):
        trace = trace_of(workload, request.outputs)
    if capacity is not None:  # The weights are not on the device yet, so what is free there is too much.
        resident = needs_of(workload, trace).resident_bytes
        if not (spare := capacity.budget_beside(resident)):
            raise BudgetError(
                f"The model's state and inputs take {format_size(resident)}, which leaves no budget on "
                f"{capacity.description}. `snugfit estimate` says what else would help."
            )
        budget = as_typed(spare)
    with working("Planning"):
        found = plan_of(trace, budget)
    line = f"model = {fit_call(budget, request.outputs)}"
    code = _listing(found) if show_code else []
    data = {**workload.data(), "card": card_data(device), "budget": budget, "line": line, **plan_data(found)}
    return Report(
        data,
        [*workload.heading(), *card_lines(device), "", str(found), "", *code, line],
        picture=found._picture,
    )


def _for_the_card(compared: Comparison, capacity: Capacity, show_code: bool, draws: bool) -> Report:
    """The planner itself runs only for its code or its picture, as it takes a minute for a deep model."""
    asked, way = compared.found.asked, compared.chosen
    lines: list[Any] = [*asked.heading(), f"On {capacity.description}", *card_lines(asked.device)]
    lines += ["", *compared.lines(), ""]
    data = {**asked.data(), "card": card_data(asked.device), "budget": "auto", **compared.data()}
    if way is None or way.layout is None:
        raise BudgetError("\n".join([*compared.conclusion(), "", *compared.lines()]))
    call = way.layout.call
    data |= {"line": compared.code[-1], "peak_bytes": call.device_bytes, "seconds": call.seconds}
    data |= {"eager_peak_bytes": None, "verified": False, "code": None}
    lines += [f"Predicted for {name_of(way.workload)}:", *placement_table(placements_of(way))]
    if not (show_code or draws):
        again = f"The backward pass makes {call.recomputed_share:.0%} of the forward pass's products again. "
        more = again * bool(call.recomputed_share) + "--code runs the planner on the whole model."
        return Report(data, [*lines, more, "", *compared.conclusion()])
    found = compared.plan()
    lines += ["", str(found), "", *(_listing(found) if show_code else []), *compared.conclusion()]
    *state, own = placements_of(way)
    rows = *state, replace(own, device_bytes=found.peak_bytes, host_bytes=found.host_bytes)
    shown = replace(found._picture, placements=rows, state=(), device_budget_bytes=capacity.available_bytes)
    return Report(data | plan_data(found), lines, picture=shown)


def _listing(found: Plan) -> list[Any]:
    from rich.syntax import Syntax

    return [Syntax(found.code, "python", background_color="default")]
