"""A rank's program, traced: its exact peak, and its form within a budget."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from snugfit.internal.calls import unobserved
from snugfit.internal.graphs import Adjoint, Backward, NodeInfo
from snugfit.internal.memory import Timeline
from snugfit.internal.planning import Trace, capture_of, fit_graph
from snugfit.internal.plugins import manager
from snugfit.plugin import Call, FittedGraph
from snugfit_autoparallel._lower.collectives import follow_back
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._strategies.consistency import Route


class LocalTrace:
    def __init__(self, program: RankProgram) -> None:
        flow = program.flow
        with unobserved(), torch.inference_mode(False):
            inputs = [
                torch.empty(
                    program.local(value := flow.value(node), program.chosen[node].output),
                    dtype=value.dtype,
                    device="meta",
                    requires_grad=flow.learns(node),
                )
                for node in flow.inputs
            ]
            # Tensors on the meta device are traced as if they were where this one is.
            self._anchor = torch.empty(1, device=flow.device)
        with torch.inference_mode(False), torch.set_grad_enabled(flow.trains), _without_autocast(flow.device):
            self._call = Call(program, [*inputs, self._anchor], {})
            capture = capture_of(self._call)
            with unobserved():
                self._spell_out_backwards(capture.graph)
            self.trace = Trace(self._call, flow.priced.device, capture)
        if (gap := self.trace.capture.gap) is not None:
            raise getattr(self.trace.capture, "error", None) or AssertionError(str(gap))
        self.fitted: FittedGraph | None = None

    def _spell_out_backwards(self, graph: fx.Graph) -> None:
        """A redistribution is then analysed and fitted as ordinary operators, which hold nothing."""
        made: dict[Hashable, fx.Graph] = {}
        for node in graph.nodes:
            function = NodeInfo(node).function
            if function and (routes := function.apply.args[1:]) and isinstance(routes[0], Route):
                (value,), (_, route, rank) = NodeInfo(node).tensor_meta, routes
                if (key := (value.shape, value.dtype, route)) not in made:
                    given = torch.empty(value.shape, dtype=value.dtype, device="meta"), self._anchor
                    call = Call(lambda each, _: follow_back(each, route, rank), given, {})  # noqa: B023
                    made[key] = capture_of(call).graph
                backward = Backward([Adjoint(made[key], [0, 0], [0])])  # Nothing reads the anchor.
                NodeInfo(node).function = replace(function, backward=backward)

    @property
    def timeline(self) -> Timeline:
        return self.trace.timeline(self.fitted)

    def fit(self, budget_bytes: int) -> FittedGraph:
        """Chunks and rematerialises. Raises `BudgetError`."""
        budget = max(budget_bytes - self.trace.capture.constant_bytes, 1)
        self.fitted = fit_graph(self.trace.graph, self.trace.facts, budget, fuse=True)
        return self.fitted

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        assert self.fitted is not None
        outputs = self.fitted.module.forward(*(each.contiguous() for each in inputs), self._anchor)
        return self.trace.capture.finish(self._call, outputs)  # type: ignore[no-any-return]


def can_be_fitted(program: RankProgram, mesh_shape: Sequence[int]) -> bool:
    """Ranks must make the same plan, or their collectives would not meet. So their shards must be alike."""
    if program.flow.is_random or not manager().hook.snugfit_fit_graph.get_hookimpls():
        return False
    flow, last = program.flow, tuple(size - 1 for size in mesh_shape)
    return all(
        spec.local_shape(value.shape, tuple(mesh_shape))
        == spec.local_shape(value.shape, tuple(mesh_shape), last)
        for node, strategy in program.chosen.items()
        for value, spec in (
            *((each, strategy.output) for each in flow.outputs(node)),
            *zip(getattr(flow.facts.nodes[node].call, "inputs", ()), strategy.inputs, strict=True),
        )
    )


def _without_autocast(device: torch.device) -> Any:
    """The graph has its casts already."""
    return torch.autocast(device.type, enabled=False)
