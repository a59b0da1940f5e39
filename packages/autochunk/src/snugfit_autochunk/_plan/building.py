"""Builds a planner's paths, and holds each whole graph to its budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import fx

from snugfit import BudgetError
from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NEAR_MINIMUM, describe_tensor, place_of
from snugfit.internal.memory import Memory, Timeline
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import followed, in_numbers, mapped, only_numbers
from snugfit.internal.text import format_size
from snugfit.plugin import GraphFacts, LoopSummary
from snugfit_autochunk._emit.codegen import AutoChunkCodeGen
from snugfit_autochunk._emit.collectives import overlap_collectives, overlapping, room_to_overlap
from snugfit_autochunk._emit.graph import emit
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._plan.blockers import blocker_of
from snugfit_autochunk._plan.fragmentation import MOST_RESERVED, SMALLEST_BUDGET, reserved_bytes
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.parking import WORTH_MOVING
from snugfit_autochunk._search.select import Catalogue, Hop

# On CUDA a plan gives up a little time, in steps, to keep what the allocator reserves near the budget.
MOST_SLOWDOWN, _RUNGS_PER_DOUBLING = 1.04, 16
# Building a deep graph again takes seconds.
_MOST_NODES_REBUILT = 8000
# A plan that the link bounds is hardly slower in much less, so it takes a few long steps. One for a video
# decoder was predicted to take 1.45 s in 1,909 MiB, 1.28 s in 1,584 and 1.31 s in 1,096.
_HOST_STEPS, _HOST_STEP = 3, 0.75


CURVE_RATIO = 0.8
"""Each point of a graph's curve has at most this share of the bytes of the one before."""


@dataclass(frozen=True)
class Built:
    graph: fx.Graph
    facts: GraphFacts
    decisions: Decisions
    catalogue: Catalogue
    planner: Planner | None = None
    """The one that searched, unless the decisions were stored."""

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of_graph(self.facts)

    @property
    def is_within_host(self) -> bool:
        """Only parked values can exceed it: an edge does not know which of them are still on the host."""
        most = self.planner.host_bytes if self.planner else 0
        return not most or self.timeline.peak_bytes(memory=Memory.HOST) <= most


def module_of(graph: fx.Graph) -> fx.GraphModule:
    graph.set_codegen(AutoChunkCodeGen(list(symbols.named) if (symbols := followed()) else ()))
    return fx.GraphModule(torch.nn.Module(), graph, "Fitted")


def built_from(catalogue: Catalogue, decisions: Decisions, planner: Planner | None = None) -> Built:
    graph = emit(catalogue, decisions)
    with only_numbers():
        return Built(graph, analyse(graph, catalogue.program.facts.device), decisions, catalogue, planner)


def _build(planner: Planner, path: list[Hop], budget: float) -> Built:
    return built_from(planner.catalogue, planner.decide(path, budget), planner)


def within(planner: Planner, budget: int, may_nest: bool = True) -> Built | None:
    """On CUDA: the largest plan on a fixed ladder whose reserve is near the budget, or else the smallest
    that is not much slower. As the rungs do not depend on the budget, a tighter one never gets more."""
    if not hardware(planner.device).caches_segments or budget < SMALLEST_BUDGET:
        return fastest(planner, budget, may_nest)
    built = fastest(planner, _rung_below(budget), may_nest)
    if built is None:
        return fastest(planner, budget, may_nest)
    slowest, steps, share = (
        built.timeline.seconds * MOST_SLOWDOWN,
        _MOST_NODES_REBUILT // len(built.graph.nodes),
        1.0,
    )
    if built.timeline.peak_bytes(memory=Memory.HOST):
        steps, share = _HOST_STEPS, _HOST_STEP
    for _ in range(steps):
        if reserved_bytes(built.graph, built.facts) <= budget * MOST_RESERVED:
            break
        if planner.selector.fastest(built.facts.peak_bytes / MOST_RESERVED) is None:
            break  # A few tensors fill this plan, and smaller pieces would hardly change its reserve.
        smaller = fastest(planner, _rung_below(int(built.facts.peak_bytes * share) - 1), may_nest)
        if smaller is None or smaller.timeline.seconds > slowest:
            break
        built = smaller
    return built


def _rung_below(size: int) -> int:
    rung = math.floor(math.log2(max(size, 1)) * _RUNGS_PER_DOUBLING)
    return min(int(2 ** (rung / _RUNGS_PER_DOUBLING)), size)


def fastest(planner: Planner, budget: int, may_nest: bool = True) -> Built | None:
    """The whole graph is analysed once more, so that the budget rests on no assumption of the search."""
    target = budget
    while (path := planner.fastest(target, may_nest)) is not None:
        built = _build(planner, path, target)
        if built.facts.peak_bytes <= budget:
            return built if built.is_within_host else None
        target -= max(built.facts.peak_bytes - budget, budget // 100)
    return None


def _at(planner: Planner, budget: float) -> Built:
    path = planner.fastest(budget)
    assert path is not None, "the minimum was found on a path"
    return _build(planner, path, budget)


def smallest(planner: Planner) -> Built:
    return _at(planner, math.floor(planner.minimum() * NEAR_MINIMUM))


def nearest(planner: Planner, budget: int) -> Built:
    """Estimates err upwards, so the smallest plans may fit a budget that the search says they miss."""
    candidates = smallest(planner), _at(planner, planner.minimum())
    return min(candidates, key=lambda each: max(each.facts.peak_bytes, budget))


def better(plain: Built | None, parking: Built | None, budget: int | None) -> Built | None:
    """The one that parks values must be clearly faster, or else smaller where the other is too large."""
    if parking is None or not parking.is_within_host:
        return plain
    if plain is None:
        return parking
    ours, theirs = parking.facts.peak_bytes, plain.facts.peak_bytes
    if budget is None:
        return parking if ours * NEAR_MINIMUM < theirs else plain
    if max(ours, theirs) > budget:
        return parking if ours < theirs else plain
    return parking if parking.timeline.seconds < plain.timeline.seconds * WORTH_MOVING else plain


def last_resort(planners: Sequence[Planner], budget: int | None) -> Built:
    """The smallest plan, of a planner and perhaps of a second that parks values."""
    plain, *parking = (smallest(each) if budget is None else nearest(each, budget) for each in planners)
    return better(plain, next(iter(parking), None), budget) or plain


def leaving_room(catalogue: Catalogue, budget: int, search: Callable[[int], Built | None]) -> Built | None:
    """For collectives that are under way, if any plan does."""
    room = room_to_overlap(catalogue.program.facts, budget)
    return (search(budget - room) if room else None) or search(budget)


def overlapped(built: Built, budget: int | None) -> Built:
    """With its collectives running beside the other work. It uses `built` up, and nothing may be reordered
    afterwards."""
    if not overlapping(built.facts):
        return built
    peak = built.facts.peak_bytes
    limit = peak if budget is None else min(budget, peak + room_to_overlap(built.facts, budget))
    with only_numbers():
        blocking = mapped(built.graph, lambda size: size)
        overlap_collectives(built.graph, built.facts, limit)
        if (facts := analyse(built.graph, built.facts.device)).peak_bytes <= limit:
            return replace(built, facts=facts)
        return replace(built, graph=blocking, facts=analyse(blocking, built.facts.device))


def is_slow(built: Built | None, share: float) -> bool:
    """Beside its program with ample memory. Only then is a search that parks values worth its time."""
    return built is None or built.timeline.seconds > share * built.catalogue.program.facts.seconds


def held_to(built: Built | None, budget: int | None) -> Built | None:
    if built is not None and budget is not None and built.facts.peak_bytes > budget:
        raise BudgetError(
            reason_for(built.facts) + blocker_of(built.catalogue.program, built.facts.peak_bytes),
            minimum_bytes=built.facts.peak_bytes,
        )
    return built


def reason_for(facts: GraphFacts) -> str:
    running, *held = facts.at_peak
    known = facts.nodes[running]
    what = "one piece of the loop" if isinstance(running.target, Loop) else describe_tensor(running, known)
    lines = [
        f"{what}, {format_size(known.allocated_bytes + known.cost.temporary_bytes)}, {place_of(running)}"
    ]
    for node in held[:3]:
        size = format_size(facts.nodes[node].allocated_bytes)
        lines.append(f"{describe_tensor(node, facts.nodes[node])}, {size}, made {place_of(node)}")
    return "At that plan's peak it holds:\n" + "\n".join(f"  {line}" for line in lines)


def summaries(facts: GraphFacts, timeline: Timeline) -> Iterator[LoopSummary]:
    start = 0.0
    for node, (seconds, peak) in zip(facts.nodes, timeline.steps(), strict=True):
        if isinstance(loop := node.target, Loop):
            yield LoopSummary(loop.title, *in_numbers((loop.extent, loop.chunk)), peak, seconds, start)
        start += seconds
