"""Everything that a plugin needs: `hookimpl`, the types that cross hooks, and a check for its tests."""

from typing import TYPE_CHECKING

import pluggy

from snugfit._exports import lazy_exports as _lazy_exports
from snugfit._meter import CommandReading, Meter, Reading
from snugfit._quantised import QuantisedLayer
from snugfit._sources import ModelSetup, ModelSource, OptimizerSource, Quantisation

if TYPE_CHECKING:
    from snugfit._call.call import Call
    from snugfit._call.capture import Capture, Gap
    from snugfit._call.gaps import run_untraced
    from snugfit._graph.facts import GraphFacts, NodeFacts, TrainingStep
    from snugfit._graph.fitted import FittedGraph, LoopSummary
    from snugfit._graph.infer import results_of
    from snugfit._graph.nodes import Cost
    from snugfit._graph.patterns import Match, OneOf, Op, Rewrite, Steps
    from snugfit._hardware.rates import Rates
    from snugfit._operators.axes import Along, Axis, Part, Reduction
    from snugfit._operators.derivatives import Derivative
    from snugfit._operators.values import OpCall, TensorMetadata
    from snugfit._oracle import axes_of, check_axis_rules
    from snugfit._python.objects import Sealed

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
    "ModelSetup",
    "ModelSource",
    "NodeFacts",
    "OneOf",
    "Op",
    "OpCall",
    "OptimizerSource",
    "Part",
    "Quantisation",
    "QuantisedLayer",
    "Rates",
    "Reading",
    "Reduction",
    "Rewrite",
    "Sealed",
    "Steps",
    "TensorMetadata",
    "TrainingStep",
    "axes_of",
    "check_axis_rules",
    "hookimpl",
    "results_of",
    "run_untraced",
]


__getattr__ = _lazy_exports(
    "snugfit",
    {
        "_call.call": "Call",
        "_call.capture": "Capture Gap",
        "_call.gaps": "run_untraced",
        "_graph.facts": "GraphFacts NodeFacts TrainingStep",
        "_graph.fitted": "FittedGraph LoopSummary",
        "_graph.infer": "results_of",
        "_graph.nodes": "Cost",
        "_graph.patterns": "Match OneOf Op Rewrite Steps",
        "_hardware.rates": "Rates",
        "_operators.axes": "Along Axis Part Reduction",
        "_operators.derivatives": "Derivative",
        "_operators.values": "OpCall TensorMetadata",
        "_oracle": "axes_of check_axis_rules",
        "_python.objects": "Sealed",
    },
)
