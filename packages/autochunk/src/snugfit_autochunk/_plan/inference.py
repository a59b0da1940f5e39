"""Fits a graph that needs no gradients: rewrite, select loops, generate code."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit import BudgetError
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.memory import Memory, Timeline
from snugfit.internal.sizes import followed, in_numbers, only_numbers
from snugfit.internal.text import progress
from snugfit.plugin import FittedGraph, GraphFacts
from snugfit_autochunk._emit.fetches import insert_fetches
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.compiling import with_faster_code
from snugfit_autochunk._plan.fragmentation import insert_releases
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.sized import SizedGraph, SizedPlan, searched
from snugfit_autochunk._plan.stored import remembered
from snugfit_autochunk._plan.teams import is_true_of_any
from snugfit_autochunk._rewrite import Workspace, prepared, with_kernels
from snugfit_autochunk._rewrite.caches import leave_cache_on_host
from snugfit_autochunk._run.fetches import releasing
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_SLOW = 1.25


def fit_inference(
    source: fx.Graph, budget: int | None, device: torch.device, fuse: bool, compile: bool, host_bytes: int = 0
) -> FittedGraph:
    refusals = []
    for cached in _caches_to_try(source, budget) if host_bytes and budget else [()]:
        try:
            built, facts = _search(source, budget, device, fuse, compile, host_bytes, cached)
            break
        except BudgetError as refusal:
            refusals.append(refusal.with_traceback(None))
    else:
        raise min(refusals, key=lambda each: each.minimum_bytes or math.inf)
    built = building.overlapped(with_faster_code(built, budget, fuse, compile), budget)
    sized = SizedPlan(built, symbols, budget, int, host_bytes) if (symbols := followed()) else None
    timeline = built.timeline
    figures = timeline.peak_bytes(), timeline.seconds, list(building.summaries(built.facts, timeline))
    with only_numbers():
        insert_releases(built.graph, built.facts, budget)
    fetches = insert_fetches(built.graph, built.facts)
    module = building.module_of(built.graph)
    if fetches:
        vars(module)["forward"] = releasing(module.forward)
    fitted = FittedGraph(module, *figures, built.decisions, timeline=timeline.steps(), unknown=facts.unknown)
    fitted = replace(fitted, host_bytes=timeline.peak_bytes(memory=Memory.HOST), fetches=fetches)
    fitted = replace(fitted, account=timeline)
    return replace(fitted, at_sizes=SizedGraph(fitted, sized) if sized else None)


def _caches_to_try(source: fx.Graph, budget: int) -> list[Sequence[int]]:
    """Each later call would read a cache over the link, so it leaves only where nothing else fits."""
    output: Any = source.output_node()
    if not (cached := NodeInfo(output).cached):
        return [()]
    size = sum(in_numbers(NodeInfo(output.args[0][at]).tensor_meta).nbytes for at in cached)
    return [cached, ()] if size > budget else [(), cached]


def _search(
    source: fx.Graph,
    budget: int | None,
    device: torch.device,
    fuse: bool,
    compile: bool,
    host_bytes: int,
    cached: Sequence[int],
) -> tuple[building.Built, GraphFacts]:
    team = NodeInfo(source.output_node()).team
    with progress("snugfit: planning") as report:
        for workspace in (Workspace.within(budget), Workspace()):
            graph, facts = prepared(source, device, fuse, workspace)
            facts = with_kernels(graph, facts, workspace, compile) if fuse else facts
            if cached:
                facts = leave_cache_on_host(graph, facts, cached)
                if Timeline.of_graph(facts).peak_bytes(memory=Memory.HOST) > host_bytes:
                    raise BudgetError("The host has no room for the cache.")
            search = partial(_within, is_true_of_any(team, workspace.is_taken), report, host_bytes=host_bytes)
            if built := searched(graph, facts, budget, search, team, host_bytes):
                return built, facts
    raise AssertionError("the last try takes no workspace")


def _within(
    may_fail: bool,
    report: Callable[[float], None] | None,
    catalogue: Catalogue,
    budget: int | None,
    host_bytes: int = 0,
) -> building.Built | None:
    """Unless it `may_fail`, the smallest plan is the answer to a budget that none meets."""

    def search() -> building.Built | None:
        plain = Planner(catalogue, report=report)
        # Nested loops are slow to find and to run, so the host is tried before them.
        within = partial(building.within, plain, may_nest=not host_bytes)
        built = None if budget is None else building.leaving_room(catalogue, budget, within)
        planners = [plain]
        if host_bytes and building.is_slow(built, _SLOW):
            parking = Planner(catalogue, report=report, host_bytes=host_bytes)
            planners += [parking] * parking.selector.can_park
        if budget is not None and planners[1:]:
            built = building.better(built, building.within(planners[1], budget), budget)
        if budget is not None and host_bytes and built is None:
            built = building.within(plain, budget)
        return built or (None if may_fail else building.last_resort(planners, budget))

    return remembered(catalogue, (budget, may_fail, host_bytes), search)


def inference_curve(
    source: fx.Graph, device: torch.device, budget: int, fuse: bool
) -> Iterator[tuple[int, float]]:
    graph, facts = prepared(source, device, fuse)
    selector = Planner(Catalogue(Program(graph, facts))).selector
    for size, seconds, _ in selector.curve(budget / building.CURVE_RATIO, 0, building.CURVE_RATIO):
        yield size, seconds
