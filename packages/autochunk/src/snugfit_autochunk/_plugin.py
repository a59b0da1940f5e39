"""The hooks that this package answers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    import torch
    from torch import fx

    from snugfit.plugin import FittedGraph, GraphFacts, Rewrite


@hookimpl
def snugfit_fit_graph(
    graph: fx.Graph,
    device: torch.device,
    budget_bytes: int | None,
    fuse: bool,
    compile: bool,
    similar: FittedGraph | None,
    facts: GraphFacts,
    saves_nothing: bool,
) -> FittedGraph:
    from snugfit_autochunk._search.decisions import Decisions

    like = similar.structure if similar is not None and isinstance(similar.structure, Decisions) else None
    if facts.step is not None:
        from snugfit_autochunk._plan.training import fit_step

        return fit_step(graph, facts.step, device, budget_bytes, fuse, compile, like, saves_nothing)
    from snugfit_autochunk._plan.inference import fit_inference

    return fit_inference(graph, device, budget_bytes, fuse, compile, like)


@hookimpl
def snugfit_graph_curve(
    graph: fx.Graph, device: torch.device, budget_bytes: int, fuse: bool, facts: GraphFacts
) -> Iterator[tuple[int, float]]:
    from snugfit_autochunk._plan.inference import inference_curve
    from snugfit_autochunk._plan.training import StepPlans

    if facts.step is None:
        yield from inference_curve(graph, device, budget_bytes, fuse)
    elif facts.step.obstacle is None:
        yield from StepPlans(facts.step, device, budget_bytes, fuse, False).curve(budget_bytes)


@hookimpl
def snugfit_patterns() -> list[Rewrite]:
    from snugfit_autochunk._rewrite.fused_activations import ACTIVATION
    from snugfit_autochunk._rewrite.fused_norms import RMS_NORM

    return [RMS_NORM, ACTIVATION]
