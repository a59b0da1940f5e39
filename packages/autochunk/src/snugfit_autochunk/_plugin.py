"""The hooks that this package answers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    import torch
    from torch import fx

    from snugfit.internal.sizes import SymbolicGraph
    from snugfit.plugin import FittedGraph, GraphFacts, Rewrite


@hookimpl
def snugfit_fit_graph(
    graph: fx.Graph,
    device: torch.device,
    budget_bytes: int | None,
    fuse: bool,
    compile: bool,
    facts: GraphFacts,
    saves_nothing: bool,
    symbolic: SymbolicGraph | None,
    host_bytes: int,
) -> FittedGraph:
    from snugfit_autochunk._plan.bodies import fit_with_bodies, has_bodies
    from snugfit_autochunk._plan.inference import fit_inference
    from snugfit_autochunk._plan.sized import with_symbols
    from snugfit_autochunk._plan.training import fit_step

    def fit(source: fx.Graph) -> FittedGraph:
        if facts.step is not None:
            return fit_step(
                source, facts.step, device, budget_bytes, host_bytes, fuse, compile, saves_nothing
            )
        within = partial(fit_inference, device=device, fuse=fuse, compile=compile)
        if has_bodies(source):
            return fit_with_bodies(source, facts, budget_bytes, within)
        return within(source, budget_bytes, host_bytes=host_bytes)

    return fit(graph) if symbolic is None else with_symbols(symbolic, fit)


@hookimpl
def snugfit_graph_curve(
    graph: fx.Graph, device: torch.device, budget_bytes: int, fuse: bool, facts: GraphFacts, host_bytes: int
) -> Iterator[tuple[int, float]]:
    from snugfit_autochunk._plan.inference import inference_curve
    from snugfit_autochunk._plan.step_plans import StepPlans

    if facts.step is None:
        yield from inference_curve(graph, device, budget_bytes, fuse)
    elif facts.step.obstacle is None:
        yield from StepPlans(facts.step, device, budget_bytes, host_bytes, fuse, False).curve(budget_bytes)


@hookimpl
def snugfit_budget_for_time(
    graph: fx.Graph, device: torch.device, seconds: float, fuse: bool, facts: GraphFacts, host_bytes: int
) -> int:
    from snugfit_autochunk._plan.timing import budget_for_time

    return budget_for_time(graph, device, seconds, fuse, facts, host_bytes)


@hookimpl
def snugfit_patterns() -> list[Rewrite]:
    from snugfit_autochunk._rewrite.edges import LAYER_AFTER_SCATTER, LAYER_BEFORE_GATHERS
    from snugfit_autochunk._rewrite.fused_activations import ACTIVATION
    from snugfit_autochunk._rewrite.fused_norms import RMS_NORM
    from snugfit_autochunk._rewrite.gathers import JOINED_GATHERS

    return [RMS_NORM, ACTIVATION, LAYER_AFTER_SCATTER, LAYER_BEFORE_GATHERS, JOINED_GATHERS]
