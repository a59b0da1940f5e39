"""Fits a graph that needs no gradients: rewrite, select loops, generate code."""

from __future__ import annotations

import torch
from torch import fx

from snugfit._graph.effects import prune
from snugfit._graph.facts import timed
from snugfit._progress import progress
from snugfit.plugin import FittedGraph, GraphFacts
from snugfit_autochunk import _building as building
from snugfit_autochunk._fragmentation import insert_releases
from snugfit_autochunk._hooks import analyse
from snugfit_autochunk._passes import prepared
from snugfit_autochunk._passes.row_kernels import use_layer_norm_kernel, use_linear_kernel
from snugfit_autochunk._passes.tiled_copies import use_tiled_copies
from snugfit_autochunk._planner import Planner
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

_WORKSPACE_SHARE = 16


def fit_graph(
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
            has_workspace = use_linear_kernel(graph, facts, workspace_bytes)
            facts = _with_kernels(graph, facts, has_workspace, compile) if fuse else facts
            catalogue, built = Catalogue(Program(graph, facts)), None
            if budget is not None and similar is not None and isinstance(similar.structure, dict):
                built = building.within(Planner(catalogue, structure=similar.structure), budget)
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
    figures = facts.peak_bytes, facts.seconds, loops, built.structure
    return FittedGraph(module, *figures, timeline=timed(facts), unknown=unknown)


def _with_kernels(graph: fx.Graph, facts: GraphFacts, is_stale: bool, compile: bool) -> GraphFacts:
    """Inductor fuses a layer norm with its neighbours, which a kernel of ours would prevent."""
    for rewrite in (*[use_layer_norm_kernel] * (not compile), use_tiled_copies):
        if is_stale:
            prune(graph)
            facts = analyse(graph, facts.device)
        is_stale = rewrite(graph, facts)
    return analyse(graph, facts.device) if is_stale else facts
