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
from snugfit_autochunk._graphs import PlanInfo
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.flow import AxisUse
from snugfit_autochunk._search.program import Program, Transfer, in_place_form
from snugfit_autochunk._search.region import region_at
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.select import Catalogue
from snugfit_autochunk._search.streaming import streamed_by


def emit(catalogue: Catalogue, decisions: Decisions, is_inner: bool = False) -> fx.Graph:
    program, (_, orders, stretches) = catalogue.program, decisions
    builder, schedules, device = Builder(program), list(map(catalogue.schedule, orders)), program.facts.device
    for node in program.graph.find_nodes(op="placeholder"):
        builder.current(node)
    transfers = Transfers(builder)
    for order, start, end, loop, parked in stretches:
        schedule, step = schedules[order], schedules[order].steps[start]
        transfers.park(parked)
        if isinstance(step, Transfer):
            transfers.add(step)
            continue
        region = loop and region_at(schedule, catalogue.flows, start, end, _use(schedule, end, loop.use))
        for at in range(start, region.start if region else end):
            with transfers.around(schedule, at, at + 1, {}):
                builder.latest.update(builder.run(schedule.steps[at]))
        if loop is None or region is None:
            continue
        _, chunk, inner, streams = loop
        symbols = None if is_inner or inner else followed()
        streamed = streamed_by(region, streams)
        chunk, rule = piece_size(symbols, region, chunk, streamed) if symbols else (chunk, None)
        with transfers.around(schedule, region.start, end, streamed):
            node = build_region(builder, region, chunk, partial(finish_loop, device, inner), streamed)
        cast(Loop, node.target).piece_size = rule
        NodeInfo(node).recomputed_share = builder.note_run(schedule.steps[region.start : end])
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
            PlanInfo(step.node).pure_form = step.node.target, bool(slot)
            step.node.target = in_place_form(step.node.target)
            step.node.args = step.node.args[::-1] if slot else step.node.args
