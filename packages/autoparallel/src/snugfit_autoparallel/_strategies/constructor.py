"""The strategies and the cost graph of a model's call, for programs that run the solver themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from snugfit.internal.calls import example_call
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._solver.cost_graph import CostGraph
from snugfit_autoparallel._strategies.flow import DataFlow, forward_trace
from snugfit_autoparallel._strategies.given import mesh_from, names_of, pins_from, plain_model, state_factors
from snugfit_autoparallel._strategies.pricing import Pricing
from snugfit_autoparallel._strategies.strategies import Strategies


class StrategiesConstructor(Strategies):
    """The strategies of a call's inputs and operators. The arguments are those of `snugfit.plan_sharding`.

    `vectors` maps each node of the traced graph, in order, to its `StrategiesVector`.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        mesh: Mesh | Sequence[int] | int,
        placements: Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._model, links = plain_model(model), mesh_from(mesh)
        call, target = example_call(model, args, kwargs), None if device is None else torch.device(device)
        pinned, given = pins_from(placements or {}, call, links)
        super().__init__(DataFlow(forward_trace(call), names_of(model), target, given), links, pinned)

    def cost_graph(self, optimizer: Any = None) -> CostGraph:
        """Its vertices and their choices are in the order of `vectors`. Nothing in it is recomputed."""
        return Pricing(self, state_factors(optimizer, dict(self._model.named_parameters()))).cost_graph(1.0)
