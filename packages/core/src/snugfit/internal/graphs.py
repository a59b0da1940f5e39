"""The graph that all stages share: its nodes' typed fields, and how it is read and edited."""

from snugfit._graph.devices import main_device, retargeted
from snugfit._graph.effects import (
    NO_GRADIENT,
    has_effect,
    is_differentiable,
    is_foreign,
    is_operator,
    is_random,
    prune,
    sibling,
    written_arguments,
)
from snugfit._graph.emitter import Editor, Emitter, as_copied, aten, if_known, out_of_place, value_of
from snugfit._graph.facts import PureCall, describe_tensor, new_gradients
from snugfit._graph.fitted import NEAR_MINIMUM
from snugfit._graph.nodes import CustomFunction, NodeInfo, Outcome, node_name, place_of
from snugfit._graph.patterns import Matcher
from snugfit._graph.steps import ABSENCES, Absence, give_gradient, give_results

__all__ = [
    "ABSENCES",
    "NEAR_MINIMUM",
    "NO_GRADIENT",
    "Absence",
    "CustomFunction",
    "Editor",
    "Emitter",
    "Matcher",
    "NodeInfo",
    "Outcome",
    "PureCall",
    "as_copied",
    "aten",
    "describe_tensor",
    "give_gradient",
    "give_results",
    "has_effect",
    "if_known",
    "is_differentiable",
    "is_foreign",
    "is_operator",
    "is_random",
    "main_device",
    "new_gradients",
    "node_name",
    "out_of_place",
    "place_of",
    "prune",
    "retargeted",
    "sibling",
    "value_of",
    "written_arguments",
]
