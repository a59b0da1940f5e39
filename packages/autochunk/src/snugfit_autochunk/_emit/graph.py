"""Builds the graph that a plan's decisions describe. Nothing here searches."""

from functools import partial

import torch
from torch import fx

from snugfit.internal.planning import analyse
from snugfit.plugin import Cost, GraphFacts
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._emit.regions import build_region
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.program import Program, in_place_form
from snugfit_autochunk._search.region import region_at
from snugfit_autochunk._search.schedule import Schedule
from snugfit_autochunk._search.select import Catalogue


def emit(catalogue: Catalogue, decisions: Decisions) -> fx.Graph:
    program, (_, orders, stretches) = catalogue.program, decisions
    builder, schedules, device = Builder(program), list(map(catalogue.schedule, orders)), program.facts.device
    for node in program.graph.find_nodes(op="placeholder"):
        builder.current(node)
    for order, start, end, loop in stretches:
        if loop is None:
            builder.latest.update(builder.run(schedules[order].steps[start]))
        else:
            use, chunk, inner = loop
            region = region_at(schedules[order], catalogue.flows, start, end, use)
            build_region(builder, region, chunk, partial(finish_loop, device, inner))
    graph = builder.finish()
    overwrite_dead_operands(graph, analyse(graph, device))
    return graph


def finish_loop(device: torch.device, inner: Decisions | None, loop: Loop) -> Cost:
    facts = next(loop.trips(device))[0]
    if inner is None:
        overwrite_dead_operands(loop.body, facts)
    else:
        loop.body = emit(Catalogue(Program(loop.body, facts)), inner)
    return loop.cost(device)


def overwrite_dead_operands(graph: fx.Graph, facts: GraphFacts) -> None:
    """Lets element-wise operators write into an operand that the graph made and nothing reads again."""
    program = Program(graph, facts)
    schedule = Schedule(program, program.operations)
    for at, step in enumerate(schedule.steps):
        if (slot := schedule.overwritten(at)) is not None:
            step.node.target = in_place_form(step.node.target)
            step.node.args = step.node.args[::-1] if slot else step.node.args
