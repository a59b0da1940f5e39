"""Poses the division of a device between state and activations, and has all ranks agree on its answer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from snugfit import BudgetError
from snugfit.internal.devices import hardware
from snugfit.internal.memory import Curve, Point
from snugfit.internal.planning import Chooser, DeviceOptions, FitOptions, Ledger, Trace
from snugfit.internal.text import format_size
from snugfit_elixir_chunk._layout import WeightSpec
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.neighbours import Neighbours
from snugfit_elixir_chunk._planning import budgets, rates
from snugfit_elixir_chunk._planning.choice import Activations, Division, OffloadProblem
from snugfit_elixir_chunk._planning.search import Setting, Table, packings
from snugfit_elixir_chunk._runtime.ranks import Ranks

# What cannot be traced is given this much of the device at first.
_SHARE_FOR_THE_UNKNOWN = 0.5
# A call with a gap has no known minimum, but a refusal should not name a budget that leaves it nothing.
_LEAST_FOR_PARTS = 1 << 20
# How many large tensors an optimizer's own step may have at once, each of which the allocator rounds up.
_STEP_TENSORS = 16
# State that takes this share of a step to copy once travels for most of it: it goes both ways, twice.
_BUSY_SHARE = 0.125


class Setup(NamedTuple):
    """All that is known of a model's job before its first call."""

    model: nn.Module
    options: FitOptions
    asked: DeviceOptions
    device: torch.device
    ranks: Ranks
    limits: budgets.Limits
    neighbours: Neighbours = Neighbours()


def problem_of(
    setup: Setup,
    runtime: OffloadRuntime,
    trace: Trace | None,
    specs: Sequence[WeightSpec],
    uses: Sequence[Sequence[str]],
    other_bytes: int,
) -> OffloadProblem:
    """With no trace, the state may fill the device until a call asks for room."""
    device, ranks, limits, chooser = setup.device, setup.ranks, setup.limits, runtime.chooser
    by_name, step_bytes = {spec.name: spec for spec in specs}, max(spec.own_step_bytes for spec in specs)
    order = dict.fromkeys([*(name for use in uses for name in use), *by_name])
    measured = ranks.collect(rates.measure(device, ranks.data, limits.device.nbytes))[0]
    measured = replace(measured, cpu_update=1.0) if step_bytes else measured  # Only ours runs on the CPU.
    # Most operators past a gap will read no more than a weight and its bias, which are neighbours.
    together = uses if trace and not trace.capture.gap else [*uses, *pairwise(order)]
    setting = Setting(ranks.size, measured, together, hardware(device).rounded)
    tables = [Table(each, setting) for each in packings([by_name[name] for name in order], ranks.size)]
    if any(spec.kind.is_in_file for spec in specs) and _state_bytes(tables) > limits.host.nbytes:
        tables = [Table(each.packing, replace(setting, uses_disk=True)) for each in tables]
    step_bytes += _STEP_TENSORS * (hardware(device).rounded(step_bytes) - step_bytes)
    if trace is None:
        none = Activations(0, 0.0)
        return OffloadProblem(
            tables, *limits, other_bytes, lambda: none, lambda _: none, lambda _: Curve([]), step_bytes
        )
    as_asked, within = (
        partial(_as_asked, chooser, trace, limits.device.nbytes),
        partial(_within, chooser, trace),
    )
    curve = partial(_curve, chooser, trace)
    return OffloadProblem(tables, *limits, other_bytes, as_asked, within, curve, step_bytes)


def _state_bytes(tables: Sequence[Table]) -> int:
    """The most that may ever go to the host."""
    return max(int(table.host_bytes.max()) for table in tables)


def _as_asked(chooser: Chooser, trace: Trace, device_bytes: int) -> Activations:
    """The call under the user's own options alone."""
    if trace.capture.gap is not None:
        return Activations(max(trace.peak_bytes, int(_SHARE_FOR_THE_UNKNOWN * device_bytes)), trace.seconds)
    fitted = chooser.for_call(trace, Ledger())
    timeline = trace.timeline(fitted)
    notes, host_bytes = (fitted.notes, fitted.host_bytes) if fitted else ((), 0)
    return Activations(
        timeline.peak_bytes(), timeline.seconds, False, notes, host_bytes, timeline.wait_seconds
    )


def _within(chooser: Chooser, trace: Trace, limit: int) -> Activations:
    if trace.capture.gap is not None:  # Its parts are fitted as they come, and may yet be refused.
        return Activations(max(limit, min(trace.peak_bytes, _LEAST_FOR_PARTS)), trace.seconds)
    fitted = chooser.plan_or_refuse(trace, limit, Ledger())
    note = f"Activations are chunked, from {format_size(trace.peak_bytes)}."
    wait = trace.timeline(fitted).wait_seconds
    return Activations(limit, fitted.seconds, True, (note, *fitted.notes), fitted.host_bytes, wait)


def _curve(chooser: Chooser, trace: Trace, limit: int) -> Curve[None]:
    """Past a gap nothing is known, so less is taken to cost nothing, down to half."""
    return (
        chooser.curve(trace, limit)
        if trace.capture.gap is None
        else Curve([Point(limit // 2, trace.seconds, None)])
    )


def divided(
    setup: Setup, runtime: OffloadRuntime, problem: OffloadProblem, trace: Trace | None
) -> tuple[OffloadProblem, Division]:
    """A call's plan takes the link to be free. If the state keeps it busy, activations avoid the host.

    Weights that fit no block leave the device last of all.
    """
    state_bytes = _state_bytes(problem.tables)
    host_bytes, away = (
        setup.limits.for_activations(setup.device, state_bytes),
        state_bytes - problem.device.nbytes,
    )
    if host_bytes and away > 0:
        is_busy = trace is None or away > _BUSY_SHARE * trace.seconds * problem.tables[0].rates.up
        if any(setup.ranks.collect(is_busy)):
            with suppress(BudgetError):
                return _agree(setup.ranks, problem)
    runtime.host_bytes = host_bytes
    with suppress(*[BudgetError] * (setup.ranks.size == 1)):
        return _agree(setup.ranks, problem)
    tables = [each.allowing_oversize() for each in problem.tables]
    # The call takes all that the smallest blocks leave, and nearly every weight is too large for those.
    roomy = [
        each for each in tables if 2 * each.least_device_bytes(problem.host.nbytes) <= problem.device.nbytes
    ]
    if roomy[1:]:
        with suppress(BudgetError):
            return _agree(setup.ranks, replace(problem, tables=roomy[-1:]))
    return _agree(setup.ranks, replace(problem, tables=tables))


def _agree(ranks: Ranks, problem: OffloadProblem) -> tuple[OffloadProblem, Division]:
    """Ranks may have examples of different sizes. The most crowded one chooses the packing for all."""
    first = _refused_together(ranks, problem.solve)
    crowding = first.activations.nbytes + problem.other_bytes, problem.tables.index(first.choice.table)
    table = problem.tables[max(ranks.collect(crowding))[1]]
    problem = replace(problem, tables=[table])
    return problem, _refused_together(
        ranks, lambda: first if table is first.choice.table else problem.solve()
    )


def _refused_together(ranks: Ranks, solve: Callable[[], Division]) -> Division:
    refusal = None
    try:
        division = solve()
    except BudgetError as error:
        refusal = error.minimum_bytes, str(error)
    if refusals := [each for each in ranks.collect(refusal) if each]:
        raise BudgetError(max(refusals)[1], minimum_bytes=max(refusals)[0])
    return division
