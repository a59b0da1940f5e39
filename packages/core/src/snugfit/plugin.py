"""Everything that a plugin needs: `hookimpl`, the types that cross hooks, and a check for its tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import pluggy

from snugfit._meter import CommandReading, Meter, Reading
from snugfit._sources import ModelSource

if TYPE_CHECKING:
    from snugfit._call.call import Call
    from snugfit._call.capture import Capture, Gap
    from snugfit._graph.facts import GraphFacts, NodeFacts, TrainingStep
    from snugfit._graph.fitted import FittedGraph, LoopSummary
    from snugfit._graph.nodes import Cost
    from snugfit._graph.patterns import Match, OneOf, Op, Rewrite, Steps
    from snugfit._hardware.rates import Rates
    from snugfit._operators.axes import Along, Axis, Part, Reduction
    from snugfit._operators.derivatives import Derivative
    from snugfit._operators.values import OpCall, TensorMetadata
    from snugfit._oracle import axes_of, check_axis_rules

hookimpl = pluggy.HookimplMarker("snugfit")

__all__ = [
    "Along",
    "Axis",
    "Call",
    "Capture",
    "CommandReading",
    "Cost",
    "Derivative",
    "FittedGraph",
    "Gap",
    "GraphFacts",
    "LoopSummary",
    "Match",
    "Meter",
    "ModelSource",
    "NodeFacts",
    "OneOf",
    "Op",
    "OpCall",
    "Part",
    "Rates",
    "Reading",
    "Reduction",
    "Rewrite",
    "Steps",
    "TensorMetadata",
    "TrainingStep",
    "axes_of",
    "check_axis_rules",
    "hookimpl",
]

_MODULES = (
    "_call.call",
    "_call.capture",
    "_operators.axes",
    "_graph.facts",
    "_graph.fitted",
    "_graph.patterns",
    "_hardware.rates",
    "_operators.derivatives",
    "_oracle",
)


def __getattr__(name: str) -> Any:
    # These import torch, which a plugin that only adds a command should not have to wait for.
    for module in _MODULES if name in __all__ else ():
        if found := vars(import_module(f"snugfit.{module}")).get(name):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
