"""What this package asks of its siblings."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from snugfit._registry import ask, manager
from snugfit.plugin import Axis, GraphFacts, OpCall


def analyse(graph: fx.Graph, device: torch.device) -> GraphFacts:
    facts: GraphFacts = ask("snugfit_analyse", graph=graph, device=device)
    return facts


def axes_of(call: OpCall | None) -> Sequence[Axis]:
    return (call and manager().hook.snugfit_axis_rules(call=call)) or ()
