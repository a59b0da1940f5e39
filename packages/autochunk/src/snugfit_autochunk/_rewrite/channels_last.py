"""Gives large convolutions their images with the channels last.

The tensor cores need that layout. Given any other, cuDNN transposes each image before a convolution and back
after it. Element-wise operators keep the layout, so most of the copies that this asks for are never made.

Float32 is left alone: in this layout cuDNN may take TF32 where it would not in the other.
"""

from typing import Any

import torch
from torch import fx

from snugfit.internal.backends import uses_cudnn
from snugfit.internal.graphs import Editor
from snugfit.internal.layouts import HALF, is_dense_channels_last
from snugfit.internal.operators import operators
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import GraphFacts, OpCall
from snugfit_autochunk._graphs import PlanInfo
from snugfit_kernels.internal import uses_triton

aten = torch.ops.aten

_CONVOLUTIONS = set(operators("conv2d.default conv3d.default conv_transpose2d.input conv_transpose3d.input"))
_SMALLEST_BYTES, _CHANNELS_MULTIPLE = 8 << 20, 8


def gains_from_channels_last(facts: GraphFacts) -> list[fx.Node]:
    """Only generated kernels serve the operators between them as fast in either layout."""
    if not uses_triton(facts.device.type):
        return []
    calls = ((node, known.call) for node, known in facts.nodes.items() if node.target in _CONVOLUTIONS)
    return [node for node, call in calls if call is not None and _gains(in_numbers(call))]


def _gains(call: OpCall) -> bool:
    source, weight = call.inputs[:2]
    if (
        source.dtype not in HALF
        or call["groups"] != 1
        or source.ndim != weight.ndim
        or not uses_cudnn(source)
    ):
        return False
    is_large = source.nbytes >= _SMALLEST_BYTES and not source.shape[1] % _CHANNELS_MULTIPLE
    return is_large and not is_dense_channels_last(source)


def put_channels_last(convolutions: list[fx.Node], graph: fx.Graph, facts: GraphFacts) -> bool:
    made: dict[fx.Node, fx.Node] = {}
    writes = [node for node, known in facts.nodes.items() if known.writes]
    for node in (each for each in convolutions if each.users):
        source: Any = node.args[0]
        if source not in made or any(made[source] < each < node for each in writes):
            edit, ndim = Editor(node, facts), Editor(node, facts).value(source).ndim
            dense = edit.one(aten.contiguous.default, edit.permute(source, [0, *range(2, ndim), 1]))
            PlanInfo(dense).is_for_speed = True
            made[source] = edit.permute(dense, [0, ndim - 1, *range(1, ndim - 1)])
        node.update_arg(0, made[source])
    return bool(made)


def drop_needless_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    """Those whose source turned out to have that layout."""
    needless = [x for x in graph.nodes if PlanInfo(x).is_for_speed and facts.nodes[x].storage is not x]
    for node in needless:
        node.replace_all_uses_with(node.all_input_nodes[0])
    return bool(needless)
