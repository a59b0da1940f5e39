"""Builds the graph that a plan's decisions describe. Nothing here searches."""

from functools import partial
from typing import cast

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import factor_of, followed, only_numbers
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._emit.piece_size import piece_size
from snugfit_autochunk._emit.regions import build_region
from snugfit_autochunk._emit.transfers import Transfers, overlap_transfers
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.flow import AxisUse
from snugfit_autochunk._search.program import Program, Transfer, in_place_form
from snugfit_autochunk._search.region import region_at
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.select import Catalogue


def emit(catalogue: Catalogue, decisions: Decisions, is_inner: bool = False) -> fx.Graph:
    program, (_, orders, stretches) = catalogue.program, decisions
    builder, schedules, device = Builder(program), list(map(catalogue.schedule, orders)), program.facts.device
    for node in program.graph.find_nodes(op="placeholder"):
        builder.current(node)
    transfers = Transfers(builder)
    for order, start, end, loop, parked in stretches:
        steps = schedules[order].steps
        transfers.before(steps[start:end], parked)
        if isinstance(step := steps[start], Transfer):
            transfers.add(step)
            continue
        if loop is None:
            builder.latest.update(builder.run(steps[start]))
            continue
        use, chunk, inner = loop
        region = region_at(schedules[order], catalogue.flows, start, end, _use(schedules[order], end, use))
        for step in steps[start : region.start]:
            builder.latest.update(builder.run(step))
        symbols = None if is_inner or inner else followed()
        chunk, rule = piece_size(symbols, region, chunk) if symbols else (chunk, None)
        node = build_region(builder, region, chunk, partial(finish_loop, device, inner))
        cast(Loop, node.target).piece_size = rule
    graph = builder.finish()
    with only_numbers():
        overwrite_dead_operands(graph, facts := analyse(graph, device))
    overlap_transfers(graph, facts)
    return graph


def _use(schedule: Schedule, end: int, use: AxisUse) -> AxisUse:
    """A decision has numbers, of which some stand for symbols."""
    size = schedule.program.axes(schedule.steps[end - 1].node)[use.axis].size
    outer = factor_of(size, use.outer)
    return AxisUse(use.axis, outer, factor_of(size // outer, use.inner))


def finish_loop(device: torch.device, inner: Decisions | None, loop: Loop) -> Cost:
    facts = next(loop.trips(device))[0]
    if inner is None:
        overwrite_dead_operands(loop.body, facts)
        return loop.cost(device)
    if followed():  # All its trips are alike, and every size has a first.
        if loop.extent % loop.chunk:
            raise ValueError("An outer loop has a shorter last piece.")
        NodeInfo(next(iter(loop.body.nodes))).tensor_meta = 0
        facts = analyse(loop.body, device)
    loop.body = emit(Catalogue(Program(loop.body, facts)), inner, is_inner=True)
    return loop.cost(device)


def overwrite_dead_operands(graph: fx.Graph, facts: GraphFacts) -> None:
    """Lets element-wise operators write into an operand that the graph made and nothing reads again."""
    program = Program(graph, facts)
    schedule = Schedule(program, program.operations)
    for at, step in enumerate(schedule.steps):
        if (slot := schedule.overwritten(at)) is not None:
            step.node.target = in_place_form(step.node.target)
            step.node.args = step.node.args[::-1] if slot else step.node.args
