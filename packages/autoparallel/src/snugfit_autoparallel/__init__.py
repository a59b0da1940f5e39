"""Solves for the sharding of a model that fits a mesh and a budget, and runs it on `torch.distributed`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import snugfit  # noqa: F401  (on an untested torch, it checks our modules as they are imported)

if TYPE_CHECKING:
    from snugfit_autoparallel._mesh import Mesh
    from snugfit_autoparallel._mlp.transform import transformer_mlp_pass
    from snugfit_autoparallel._plan import ShardingPlan
    from snugfit_autoparallel._solver.cost_graph import CostGraph
    from snugfit_autoparallel._solver.solver import Solver
    from snugfit_autoparallel._spec import ShardingSpec
    from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager
    from snugfit_autoparallel._strategies.constructor import StrategiesConstructor
    from snugfit_autoparallel._strategies.liveness import GraphAnalyser
    from snugfit_autoparallel._strategies.strategies import ShardingStrategy, StrategiesVector

__all__ = [
    "CostGraph",
    "GraphAnalyser",
    "Mesh",
    "ShapeConsistencyManager",
    "ShardingPlan",
    "ShardingSpec",
    "ShardingStrategy",
    "Solver",
    "StrategiesConstructor",
    "StrategiesVector",
    "transformer_mlp_pass",
]

_MODULES = {
    "CostGraph": "_solver.cost_graph",
    "GraphAnalyser": "_strategies.liveness",
    "Mesh": "_mesh",
    "ShapeConsistencyManager": "_strategies.consistency",
    "ShardingPlan": "_plan",
    "ShardingSpec": "_spec",
    "ShardingStrategy": "_strategies.strategies",
    "Solver": "_solver.solver",
    "StrategiesConstructor": "_strategies.constructor",
    "StrategiesVector": "_strategies.strategies",
    "transformer_mlp_pass": "_mlp.transform",
}


def __getattr__(name: str) -> Any:
    # Loading the plugin should not import torch.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
