"""The collectives that a program's first rank takes part in, over both passes."""

import math
from collections import Counter
from collections.abc import Iterator

from torch import fx

from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._spec import Split
from snugfit_autoparallel._strategies.axes import is_batch_norm_in_training
from snugfit_autoparallel._strategies.consistency import Route
from snugfit_autoparallel._strategies.flow import operands

Collective = tuple[str, int, int]
"""Its kind, its mesh axis and its bytes."""


def collectives_of(program: RankProgram) -> Counter[Collective]:
    moves = {each for node, its in program.moves.items() for each in zip(operands(node), its, strict=True)}
    found = [each for _, move in moves for route in move if route for each in _along(route)]
    found += [each for node in program.chosen for each in _inside(program, node)]
    return Counter(each for each in found if each[2])


def _along(route: Route) -> Iterator[Collective]:
    return ((step.kind, step.axis, step.nbytes) for step in route.steps if step.kind != "slice")


def _inside(program: RankProgram, node: fx.Node) -> Iterator[Collective]:
    flow, strategy, call = program.flow, program.chosen[node], program.flow.facts.nodes[node].call
    if call is not None and is_batch_norm_in_training(call):
        axes = sorted((on for cut in strategy.cuts for on in cut.over), reverse=True)
        channels = program.local(call.inputs[0], strategy.output)[1]
        for at, on in enumerate(axes):
            ranks = math.prod(program.rank.mesh_shape[each] for each in axes[: at + 1])
            yield "all_gather", on, ranks * 3 * 8 * call.inputs[0].shape[1]
            if flow.learns(node) and strategy.output.placements[on] != Split(1):
                yield "all_reduce", on, 2 * 8 * channels
    for cut in strategy.cuts:
        for total, _ in cut.axis.reduction.state if cut.axis.reduction else ():
            shape = program.local(flow.outputs(node)[0], strategy.output)
            yield from _along(program.adding(shape, total.dtype.itemsize, cut))
