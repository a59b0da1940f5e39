"""Fits a graph that needs no gradients: rewrite, select loops, generate code."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import fx

from snugfit.internal.memory import Timeline
from snugfit.internal.sizes import followed, only_numbers
from snugfit.internal.text import progress
from snugfit.plugin import FittedGraph
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.compiling import compiled
from snugfit_autochunk._plan.fragmentation import insert_releases
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.sized import SizedGraph, SizedPlan, searched
from snugfit_autochunk._plan.stored import remembered
from snugfit_autochunk._rewrite import prepared, with_kernels
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_WORKSPACE_SHARE = 16


def fit_inference(
    source: fx.Graph, budget: int | None, device: torch.device, fuse: bool, compile: bool
) -> FittedGraph:
    # A workspace raises the smallest budget a little, so near that the plan does without.
    workspaces = [budget // _WORKSPACE_SHARE, 0] if budget and fuse else [0]
    with progress("snugfit: planning") as report:
        for workspace_bytes in workspaces:
            graph, facts = prepared(source, device, fuse)
            facts, has_workspace = (
                with_kernels(graph, facts, workspace_bytes, compile) if fuse else (facts, False)
            )
            may_fail = has_workspace and workspace_bytes > 0
            if built := searched(graph, facts, budget, partial(_within, may_fail, report)):
                break
    assert built is not None, "the last try takes no workspace"
    built = compiled(built, budget) if compile else built
    sized = SizedPlan(built, symbols, budget, int) if (symbols := followed()) else None
    timeline = Timeline.of_graph(built.facts)
    figures = timeline.peak_bytes(), built.facts.seconds, list(building.summaries(built.facts, timeline))
    with only_numbers():
        insert_releases(built.graph, built.facts, budget)
    module = building.module_of(built.graph)
    fitted = FittedGraph(module, *figures, built.decisions, timeline=timeline.steps(), unknown=facts.unknown)
    return replace(fitted, at_sizes=SizedGraph(fitted, sized) if sized else None)


def _within(
    may_fail: bool, report: Callable[[float], None] | None, catalogue: Catalogue, budget: int | None
) -> building.Built | None:
    """Unless it `may_fail`, the smallest plan is the answer to a budget that none meets."""

    def search() -> building.Built | None:
        planner = Planner(catalogue, report=report)
        if budget is None:
            return building.smallest(planner)
        return building.within(planner, budget) or (None if may_fail else building.nearest(planner, budget))

    return remembered(catalogue, (budget, may_fail), search)


def inference_curve(
    source: fx.Graph, device: torch.device, budget: int, fuse: bool
) -> Iterator[tuple[int, float]]:
    graph, facts = prepared(source, device, fuse)
    selector = Planner(Catalogue(Program(graph, facts))).selector
    for size, seconds, _ in selector.curve(budget / building.CURVE_RATIO, 0, building.CURVE_RATIO):
        yield size, seconds
