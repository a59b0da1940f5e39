"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    import torch
    from torch import fx

    from snugfit.plugin import FittedGraph, GraphFacts


@hookimpl
def snugfit_fit_graph(
    graph: fx.Graph,
    device: torch.device,
    budget_bytes: int | None,
    fuse: bool,
    compile: bool,
    similar: FittedGraph | None,
    facts: GraphFacts,
) -> FittedGraph:
    if facts.step is not None:
        from snugfit_autochunk._training.fit_step import fit_step

        return fit_step(graph, facts.step, device, budget_bytes, fuse, compile, similar)
    from snugfit_autochunk._fit_graph import fit_graph

    return fit_graph(graph, device, budget_bytes, fuse, compile, similar)


@hookimpl
def snugfit_rewrite(graph: fx.Graph, facts: GraphFacts) -> bool:
    from snugfit_autochunk._passes.attention import fuse_attention
    from snugfit_autochunk._passes.fused_activations import fuse_activations
    from snugfit_autochunk._passes.fused_losses import fuse_losses
    from snugfit_autochunk._passes.fused_norms import fuse_rms_norms

    changes = [fuse(graph, facts) for fuse in (fuse_attention, fuse_losses, fuse_rms_norms, fuse_activations)]
    return any(changes)
