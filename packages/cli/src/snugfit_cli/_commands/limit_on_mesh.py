"""`snugfit limit --mesh`: the longest input that several devices can hold between them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate, Shard

import snugfit
from snugfit import BudgetError, SnugfitError
from snugfit.internal.planning import Selecting
from snugfit.internal.text import forgotten_unit_hint, format_seconds, format_size, parse_size
from snugfit_cli._analysis.needs import optimizer_of
from snugfit_cli._analysis.planning import fit_call, trace_of
from snugfit_cli._analysis.search import LONGEST, longest
from snugfit_cli._terminal.options import Request, check_one_question
from snugfit_cli._terminal.output import Exit, Report, verdict, working
from snugfit_cli._workloads.devices import (
    as_typed,
    capacity_of,
    card_data,
    card_lines,
    choose_device,
    name_of,
    on_the_named_card,
)
from snugfit_cli._workloads.workload import Workload, default_lengths, prepare, source_of


class _Kept(nn.Module):
    def __init__(self, model: nn.Module, outputs: Sequence[str] | None) -> None:
        super().__init__()
        self.model, self._outputs = model, outputs

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return (Selecting(self.model, self._outputs) if self._outputs else self.model)(*args, **kwargs)


@on_the_named_card
def limit_on_mesh(
    request: Request,
    mesh: tuple[int, ...],
    budget: str | None,
    device_memory: str | None,
    along: Sequence[str],
) -> Report:
    check_one_question(budget is not None, device_memory, None)
    if request.quantise != "none" or (source := source_of(request)).others:
        raise SnugfitError("--mesh takes neither a pipeline nor --quantise.")
    device = choose_device(request.device, is_card=True)
    budget = budget or as_typed(capacity_of(device, device_memory).budget_beside(0))
    workload, limit = prepare(request, device, along=along, source=source), parse_size(budget)
    workload = replace(workload, request=replace(request, outputs=workload.advised_outputs))
    if (along := along or default_lengths(source))[0] not in workload.sizes:
        raise SnugfitError(f"{request.model} has no size to grow. Give one with --input, as in 1xNx64.")
    stated = [source.max_sizes[name] for name in along if name in source.max_sizes and not request.ignore_max]
    most, label, needs = min(stated, default=LONGEST), " = ".join(along), dict[int, int]()

    def least_bytes(length: int) -> int:
        try:
            needs[length] = _plan(workload, mesh, dict.fromkeys(along, length), 1).peak_bytes
        except BudgetError as refusal:
            needs[length] = refusal.minimum_bytes or LONGEST**2
        return needs[length]

    with working("Tracing"):
        trace_of(workload, workload.request.outputs)  # A call that fails is named here, with its line.
    shape = " × ".join(map(str, mesh))
    if not (length := longest(least_bytes, limit, workload.sizes[along[0]], most)):
        raise BudgetError(
            f"Not even a length of 1 fits in {format_size(limit)} on each of {shape} devices: it needs "
            f"{format_size(needs[1])}. Raise the budget, or add devices.{forgotten_unit_hint(budget)}",
            minimum_bytes=needs[1],
        )
    plan = _plan(workload, mesh, dict.fromkeys(along, length), limit)
    options = [f'device_budget="{budget}"', *["optimizer=optimizer"] * bool(optimizer_of(workload))]
    options.append(f"mesh={mesh if mesh[1:] else mesh[0]}")
    line = f"model = {fit_call(None, workload.request.outputs, *options)}"
    finding = f"{label} = {length:,} fits, with a predicted peak of {format_size(plan.peak_bytes)}. "
    finding += f"The modelled time is {format_seconds(plan.seconds)}."
    lines = [
        *workload.heading(without=along),
        f"On {shape} of {name_of(device)}, with {format_size(limit)} on each, and no host memory",
        *card_lines(device),
        "",
        *["That is the most that the model says it takes. --ignore-max searches past it."]
        * (length in stated),
        verdict(finding, Exit.FITS),
        f"  {line}",
    ]
    found = {"length": length, "peak_bytes": plan.peak_bytes, "seconds": plan.seconds}
    data = {**workload.data(), "card": card_data(device), "mesh": mesh, "along": along, "line": line}
    data["sizes"] = {name: size for name, size in workload.sizes.items() if name not in along}
    return Report({**data, "budget_bytes": limit, "fitted": {**found, "at_maximum": length == most}}, lines)


def _plan(workload: Workload, mesh: tuple[int, ...], sizes: dict[str, int], budget: int) -> Any:
    """With the weights divided by rows, as `snugfit.fit` has them."""
    model, optimizer = _Kept(workload.model, workload.request.outputs), optimizer_of(workload)
    rows = {name: [Shard(0) if x.ndim else Replicate()] * len(mesh) for name, x in model.named_parameters()}
    with working(f"Planning {', '.join(f'{k}={v}' for k, v in sizes.items())}"), workload.grad_mode():
        return snugfit.plan_sharding(
            model,
            *workload.stand_ins(sizes),
            mesh=mesh,
            device_budget=budget,
            optimizer=optimizer.make if optimizer else None,
            placements=rows,
            device=workload.device,
        )
