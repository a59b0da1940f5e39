"""Solves for the sharding of a model that fits a mesh and a budget, and runs it on `torch.distributed`."""

from typing import TYPE_CHECKING

from snugfit.internal.plugins import lazy_exports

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


__getattr__ = lazy_exports(
    "snugfit_autoparallel",
    {
        "_mesh": "Mesh",
        "_mlp.transform": "transformer_mlp_pass",
        "_plan": "ShardingPlan",
        "_solver.cost_graph": "CostGraph",
        "_solver.solver": "Solver",
        "_spec": "ShardingSpec",
        "_strategies.consistency": "ShapeConsistencyManager",
        "_strategies.constructor": "StrategiesConstructor",
        "_strategies.liveness": "GraphAnalyser",
        "_strategies.strategies": "ShardingStrategy StrategiesVector",
    },
)
