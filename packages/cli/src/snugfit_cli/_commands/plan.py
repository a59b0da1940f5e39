"""`snugfit plan`: how a call would run within a budget."""

from rich.syntax import Syntax

from snugfit import BudgetError, SnugfitError
from snugfit.internal.planning import plan_of
from snugfit.internal.text import format_size
from snugfit_cli._analysis.needs import needs_of
from snugfit_cli._analysis.planning import fit_call, plan_data, trace_of
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Report, working
from snugfit_cli._workloads.devices import (
    as_typed,
    capacity_of,
    card_data,
    card_lines,
    choose_device,
    on_the_named_card,
)
from snugfit_cli._workloads.workload import prepare


@on_the_named_card
def plan(request: Request, budget: str, device_memory: str | None, show_code: bool) -> Report:
    if device_memory is not None and budget != "auto":
        raise SnugfitError("Give --budget or --device-memory, not both. With a budget, --card names the GPU.")
    device = choose_device(request.device, is_card=device_memory is not None)
    capacity = capacity_of(device, device_memory) if budget == "auto" else None
    workload = prepare(request, device)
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
    code = [Syntax(found.code, "python", background_color="default")] if show_code else []
    data = {**workload.data(), "card": card_data(device), "budget": budget, "line": line, **plan_data(found)}
    return Report(
        data,
        [*workload.heading(), *card_lines(device), "", str(found), "", *code, line],
        picture=found._picture,
    )
