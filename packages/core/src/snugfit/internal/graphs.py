"""The graph that all stages share: its nodes' typed fields, and how it is read and edited."""

from snugfit._graph.devices import main_device, retargeted
from snugfit._graph.emitter import (
    Editor,
    Emitter,
    as_copied,
    aten,
    if_known,
    out_of_place,
    value_of,
    without_out,
)
from snugfit._graph.facts import PureCall, Spelled, describe_tensor, new_gradients
from snugfit._graph.fitted import NEAR_MINIMUM
from snugfit._graph.nodes import (
    Adjoint,
    Backward,
    CustomFunction,
    NodeInfo,
    Outcome,
    named,
    node_name,
    place_of,
    takes_gradients,
)
from snugfit._graph.patterns import Matcher
from snugfit._graph.steps import ABSENCES, Absence, give_gradient, give_results
