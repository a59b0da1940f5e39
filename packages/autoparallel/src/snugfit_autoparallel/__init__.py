"""Solves for the sharding of a model that fits a mesh and a budget, and runs it on `torch.distributed`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit_autoparallel._mesh import Mesh
    from snugfit_autoparallel._mlp_pass import transformer_mlp_pass
    from snugfit_autoparallel._plan import ShardingPlan

__all__ = ["Mesh", "ShardingPlan", "transformer_mlp_pass"]

_MODULES = {"Mesh": "_mesh", "ShardingPlan": "_plan", "transformer_mlp_pass": "_mlp_pass"}


def __getattr__(name: str) -> Any:
    # Loading the plugin should not import torch.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
