"""Fits a graph that needs no gradients: rewrite, select loops, generate code."""

from __future__ import annotations

import torch
from torch import fx

from snugfit._graph.facts import timed
from snugfit._progress import progress
from snugfit.plugin import FittedGraph
from snugfit_autochunk import _building as building
from snugfit_autochunk._hooks import analyse
from snugfit_autochunk._passes import prepared
from snugfit_autochunk._passes.tiled_copies import use_tiled_copies
from snugfit_autochunk._planner import Planner
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue


def fit_graph(
    source: fx.Graph,
    device: torch.device,
    budget: int | None,
    fuse: bool,
    compile: bool,
    similar: FittedGraph | None,
) -> FittedGraph:
    with progress("snugfit: planning") as report:
        graph, facts = prepared(source, device, fuse)
        if fuse and use_tiled_copies(graph, facts):
            facts = analyse(graph, device)
        catalogue, built = Catalogue(Program(graph, facts)), None
        if budget is not None and similar is not None and isinstance(similar.structure, dict):
            built = building.within(Planner(catalogue, structure=similar.structure), budget)
        if built is None:
            planner = Planner(catalogue, report=report)
            built = building.smallest(planner) if budget is None else building.within(planner, budget)
            built = built or building.smallest_or_refusal(planner, budget or 0)
    if compile:
        built = building.compiled(built, built.facts.peak_bytes if budget is None else budget)
    loops, facts = list(building.summaries(built)), built.facts
    module = building.module_of(built.graph)
    return FittedGraph(module, facts.peak_bytes, facts.seconds, loops, built.structure, timeline=timed(facts))
