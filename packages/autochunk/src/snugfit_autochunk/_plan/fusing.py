"""Gives a plan its generated kernels, and drops the loops that they make needless.

The search counts every operator's result. A kernel never stores most of them, so it may fit in one piece.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

from snugfit.internal.sizes import only_numbers
from snugfit_autochunk._emit.builder import Builder
from snugfit_autochunk._plan.building import MOST_SLOWDOWN, Built, built_from
from snugfit_autochunk._plan.fragmentation import MOST_RESERVED, SMALLEST_BUDGET, reserved_bytes
from snugfit_autochunk._search.decisions import Decisions, Stretch
from snugfit_kernels.internal import uses_triton

# A shorter call would have to run thousands of times to pay for compiling them.
_LEAST_SECONDS = 3e-3


def fused(built: Built, budget: int | None) -> Built:
    if not uses_triton(built.facts.device.type) or built.facts.seconds < _LEAST_SECONDS:
        return built
    limit = built.facts.peak_bytes if budget is None else budget
    if (fewer := _with_fewer_loops(built, limit)) == built.decisions:
        return _with_kernels(built, limit) or built
    whole = _with_kernels(built_from(built.catalogue, fewer, built.planner), limit)
    if whole is None or whole.timeline.seconds >= built.timeline.seconds:
        return _with_kernels(built, limit) or built
    if limit < SMALLEST_BUDGET or (reserve := _reserve(whole)) <= limit * MOST_RESERVED:
        return whole
    looped = _with_kernels(built, limit) or built
    is_cheap = looped.timeline.seconds <= whole.timeline.seconds * MOST_SLOWDOWN
    return looped if is_cheap and _reserve(looped) < reserve else whole


def _reserve(built: Built) -> int:
    with only_numbers():
        return reserved_bytes(built.graph, built.facts)


def _with_kernels(built: Built, limit: int) -> Built | None:
    from snugfit_autochunk._fuse import fuse_graph

    found = fuse_graph(built.graph, built.facts.device, limit)
    return found and replace(built, graph=found[0], facts=found[1])


def _with_fewer_loops(built: Built, limit: int) -> Decisions:
    schedules, stretches = list(map(built.catalogue.schedule, built.decisions.orders)), []
    peaks: dict[Hashable, float] = {}
    for each in built.decisions.stretches:
        schedule = schedules[each.order]
        if each.loop is not None and not each.loop.streams:
            made = [value for at in range(each.start, each.end) for value in schedule.makes[at]]
            kept = [value for value in made if schedule.dies[value] >= each.end]
            key = (
                tuple(step.kind for step in schedule.steps[each.start : each.end]),
                tuple(map(made.index, kept)),
            )
            if key not in peaks:
                peaks[key] = _peak_in_one_piece(built, each, kept)
            each = each._replace(loop=None) if schedule.live[each.start] + peaks[key] <= limit else each
        stretches.append(each)
    return built.decisions._replace(stretches=stretches)


def _peak_in_one_piece(built: Built, stretch: Stretch, kept: list[int]) -> float:
    """Beyond what was alive before."""
    from snugfit_autochunk._fuse import fuse_graph

    schedule = built.catalogue.schedule(built.decisions.orders[stretch.order])
    builder = Builder(schedule.program)
    with only_numbers():
        for step in schedule.steps[stretch.start : stretch.end]:
            builder.latest.update(builder.run(step))
    builder.graph.output(tuple(builder.latest[schedule.nodes[value]] for value in kept))
    found = fuse_graph(builder.graph, built.facts.device, math.inf)
    return math.inf if found is None else found[1].peak_bytes
