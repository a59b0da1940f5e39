"""Everything that a plugin needs: `hookimpl`, the types that cross hooks, and a check for its tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import pluggy

from snugfit._meter import CommandReading, Meter, Reading
from snugfit._sources import ModelSource

if TYPE_CHECKING:
    from snugfit._call.call import Call
    from snugfit._call.capture import Capture, Gap
    from snugfit._graph.axes import Along, Axis, Part, Reduction
    from snugfit._graph.facts import Cost, FittedGraph, GraphFacts, LoopSummary, NodeFacts
    from snugfit._graph.steps import TrainingStep
    from snugfit._graph.values import OpCall, TensorMetadata
    from snugfit._oracle import check_axis_rules

hookimpl = pluggy.HookimplMarker("snugfit")

__all__ = [
    "Along",
    "Axis",
    "Call",
    "Capture",
    "CommandReading",
    "Cost",
    "FittedGraph",
    "Gap",
    "GraphFacts",
    "LoopSummary",
    "Meter",
    "ModelSource",
    "NodeFacts",
    "OpCall",
    "Part",
    "Reading",
    "Reduction",
    "TensorMetadata",
    "TrainingStep",
    "check_axis_rules",
    "hookimpl",
]


def __getattr__(name: str) -> Any:
    # These import torch, which a plugin that only adds a command should not have to wait for.
    if name in __all__:
        for module in (
            "_call.call",
            "_call.capture",
            "_graph.axes",
            "_graph.facts",
            "_graph.steps",
            "_graph.values",
            "_oracle",
        ):
            if found := vars(import_module(f"snugfit.{module}")).get(name):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
