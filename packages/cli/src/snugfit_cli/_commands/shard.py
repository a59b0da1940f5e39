"""`snugfit shard`: a plan over a mesh of devices."""

from pathlib import Path

from snugfit import SnugfitError
from snugfit.internal.text import parse_size
from snugfit_cli._analysis.advice import sharding_of
from snugfit_cli._analysis.planning import trace_of
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Report, working, writing
from snugfit_cli._workloads.devices import (
    capacity_of,
    card_data,
    card_lines,
    choose_device,
    on_the_named_card,
)
from snugfit_cli._workloads.workload import prepare


@on_the_named_card
def shard(
    request: Request, mesh: tuple[int, ...], budget: str | None, device_memory: str | None, save: Path | None
) -> Report:
    if budget is not None and device_memory is not None:
        raise SnugfitError("Give --budget or --device-memory, not both.")
    device = choose_device(request.device, is_card=True)
    has_size = device_memory or (request.card and budget is None)
    given = capacity_of(device, device_memory).budget_beside(0) if has_size else budget
    workload = prepare(request, device)
    with working("Tracing"):
        trace_of(workload, None)  # A call that fails is named here, with its line.
    with working("Planning"):
        plan = sharding_of(workload, mesh, given)
    lines = [*workload.heading(), *card_lines(device), "", str(plan)]
    if save is not None:
        with writing(save):
            plan.save(save)
        lines += [
            "",
            f"Saved {save}. On every rank:",
            f"  plan = snugfit_autoparallel.ShardingPlan.load({str(save)!r}, model)",
            f"  model = snugfit.shard(model, plan, init_device_mesh({device.type!r}, {mesh}))",
        ]
    data = {
        **workload.data(),
        "card": card_data(device),
        "mesh": mesh,
        "budget_bytes": None if given is None else parse_size(given),
        "peak_bytes": plan.peak_bytes,
        "seconds": plan.seconds,
        "gap": plan.gap,
        "placements": {name: list(map(repr, each)) for name, each in plan.placements.items()},
    }
    return Report(data, lines)
