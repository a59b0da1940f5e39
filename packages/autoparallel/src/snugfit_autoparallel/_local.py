"""A rank's program, traced: its exact peak, and its form within a budget."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._fit.traces import Trace
from snugfit._registry import ask, manager
from snugfit._torch_private import unobserved
from snugfit.plugin import FittedGraph
from snugfit_autoparallel._collectives import follow_back
from snugfit_autoparallel._consistency import Route
from snugfit_autoparallel._lowering import Program


class LocalTrace:
    def __init__(self, program: Program) -> None:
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
            with unobserved():
                capture = ask("snugfit_capture", call=self._call)
                self._spell_out_backwards(capture.graph)
            self.trace = Trace(self._call, flow.priced.device, capture)
        if (gap := self.trace.capture.gap) is not None:
            raise getattr(self.trace.capture, "error", None) or AssertionError(str(gap))
        self.fitted: FittedGraph | None = None

    def _spell_out_backwards(self, graph: fx.Graph) -> None:
        """A redistribution is then analysed and fitted as ordinary operators, which hold nothing."""
        made: dict[Hashable, fx.Graph] = {}
        for node in (node for node in graph.nodes if "body" in node.meta and node.target is not getitem):
            _, *routes = node.meta["apply"].args
            if routes and isinstance(routes[0], Route):
                (value,), (_, route, rank) = node.meta["tensor_meta"], routes
                if (key := (value.shape, value.dtype, route)) not in made:
                    given = torch.empty(value.shape, dtype=value.dtype, device="meta"), self._anchor
                    call = Call(lambda each, _: follow_back(each, route, rank), given, {})  # noqa: B023
                    made[key] = ask("snugfit_capture", call=call).graph
                node.meta["adjoint"] = made[key]

    @property
    def peak_bytes(self) -> int:
        return (
            self.trace.peak_bytes
            if self.fitted is None
            else self.trace.with_overheads(self.fitted.peak_bytes)
        )

    def fit(self, budget_bytes: int | None) -> FittedGraph:
        """Chunks and recomputes. Raises `BudgetError`."""
        budget = None if budget_bytes is None else max(budget_bytes - self.trace.capture.constant_bytes, 1)
        options = {"budget_bytes": budget, "fuse": True, "compile": False, "similar": None}
        source = {"graph": self.trace.graph, "device": self.trace.device, "facts": self.trace.facts}
        fitted: FittedGraph = ask("snugfit_fit_graph", **source, **options)
        self.fitted = fitted
        return fitted

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        assert self.fitted is not None
        outputs = self.fitted.module.forward(*(each.contiguous() for each in inputs), self._anchor)
        return self.trace.capture.finish(self._call, outputs)  # type: ignore[no-any-return]


def can_be_fitted(program: Program, mesh_shape: Sequence[int]) -> bool:
    """Ranks must make the same plan, or their collectives would not meet. So their shards must be alike."""
    if program.flow.draws or not manager().hook.snugfit_fit_graph.get_hookimpls():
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
