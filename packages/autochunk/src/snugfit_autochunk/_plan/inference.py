"""Fits a graph that needs no gradients: rewrite, select loops, generate code."""

from collections.abc import Iterator

import torch
from torch import fx

from snugfit.internal.memory import Timeline
from snugfit.internal.text import progress
from snugfit.plugin import FittedGraph
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.fragmentation import insert_releases
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._rewrite import prepared, with_kernels
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_WORKSPACE_SHARE = 16


def fit_inference(
    source: fx.Graph,
    device: torch.device,
    budget: int | None,
    fuse: bool,
    compile: bool,
    similar: FittedGraph | None,
) -> FittedGraph:
    # A workspace raises the smallest budget a little, so near that the plan does without.
    workspaces = [budget // _WORKSPACE_SHARE, 0] if budget and fuse else [0]
    with progress("snugfit: planning") as report:
        for workspace_bytes in workspaces:
            graph, facts = prepared(source, device, fuse)
            facts, has_workspace = (
                with_kernels(graph, facts, workspace_bytes, compile) if fuse else (facts, False)
            )
            catalogue, built = Catalogue(Program(graph, facts)), None
            if budget is not None and similar is not None and isinstance(similar.structure, Decisions):
                built = building.within(Planner(catalogue, structure=similar.structure.loop_ends), budget)
            if built is None:
                planner = Planner(catalogue, report=report)
                built = building.smallest(planner) if budget is None else building.within(planner, budget)
            if built is not None or not has_workspace:
                break
        built = built or building.smallest_or_refusal(planner, budget or 0)
    if compile:
        built = building.compiled(built, built.facts.peak_bytes if budget is None else budget)
    loops, unknown, facts = list(building.summaries(built)), facts.unknown, built.facts
    insert_releases(built.graph, facts, budget)
    module = building.module_of(built.graph)
    figures = facts.peak_bytes, facts.seconds, loops, built.decisions
    return FittedGraph(module, *figures, timeline=Timeline.of_graph(facts).steps(), unknown=unknown)


def inference_curve(
    source: fx.Graph, device: torch.device, budget: int, fuse: bool
) -> Iterator[tuple[int, float]]:
    graph, facts = prepared(source, device, fuse)
    selector = Planner(Catalogue(Program(graph, facts))).selector
    for size, seconds, _ in selector.curve(budget / building.CURVE_RATIO, 0, building.CURVE_RATIO):
        yield size, seconds
