"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import fx

    from snugfit.plugin import Axis, GraphFacts, OpCall


@hookimpl
def snugfit_analyse(graph: fx.Graph, device: torch.device) -> GraphFacts:
    from snugfit_meta_prop._analysis.propagate import analyse

    return analyse(graph, device)


@hookimpl
def snugfit_axis_rules(call: OpCall) -> Sequence[Axis] | None:
    from snugfit_meta_prop._calls.axes import axes_of

    return axes_of(call)
