"""Lets element-wise operators write into an operand that the graph made and nothing reads again."""

from __future__ import annotations

from torch import fx

from snugfit.plugin import GraphFacts
from snugfit_autochunk._search.program import Program, in_place_form
from snugfit_autochunk._search.schedule import Schedule


def overwrite_dead_operands(graph: fx.Graph, facts: GraphFacts) -> None:
    program = Program(graph, facts)
    schedule = Schedule(program, program.operations)
    for at, step in enumerate(schedule.steps):
        if (slot := schedule.overwritten(at)) is not None:
            step.node.target = in_place_form(step.node.target)
            step.node.args = step.node.args[::-1] if slot else step.node.args
