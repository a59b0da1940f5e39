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

_FORWARD = operators("conv2d.default conv3d.default conv_transpose2d.input conv_transpose3d.input")
# How many of each one's first arguments are images.
_CONVOLUTIONS: dict[Any, int] = {
    **dict.fromkeys([*_FORWARD, aten.convolution.default], 1),
    torch.ops.snugfit.convolution_weight_gradient.default: 2,
}
_SMALLEST_BYTES, _CHANNELS_MULTIPLE = 8 << 20, 8


def gains_from_channels_last(facts: GraphFacts) -> list[fx.Node]:
    """Only generated kernels serve the operators between them as fast in either layout."""
    if not uses_triton(facts.device.type):
        return []
    calls = ((node, known.call) for node, known in facts.nodes.items() if node.target in _CONVOLUTIONS)
    return [node for node, call in calls if call is not None and _gains(in_numbers(call))]


def _gains(call: OpCall) -> bool:
    *images, weight = call.inputs[: _CONVOLUTIONS[call.op] + 1]
    source = images[-1]
    if source.dtype not in HALF or call["groups"] != 1 or not source.ndim == weight.ndim > 3:
        return False
    is_large = source.nbytes >= _SMALLEST_BYTES and not source.shape[1] % _CHANNELS_MULTIPLE
    return is_large and uses_cudnn(source) and not all(map(is_dense_channels_last, images))


def put_channels_last(convolutions: list[fx.Node], graph: fx.Graph, facts: GraphFacts) -> bool:
    made: dict[Any, fx.Node] = {}
    writes = [node for node, known in facts.nodes.items() if known.writes]
    for node in (each for each in convolutions if each.users):
        for at, source in enumerate(node.args[: _CONVOLUTIONS[node.target]]):
            if source not in made or any(made[source] < each < node for each in writes):
                made[source] = _with_channels_last(Editor(node, facts), source)
            node.update_arg(at, made[source])
    return bool(made)


def _with_channels_last(edit: Editor, image: Any) -> fx.Node:
    ndim = edit.value(image).ndim
    dense = edit.one(aten.contiguous.default, edit.permute(image, [0, *range(2, ndim), 1]))
    PlanInfo(dense).is_for_speed = True
    return edit.permute(dense, [0, ndim - 1, *range(1, ndim - 1)])


def drop_needless_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    """Those whose source turned out to have that layout."""
    needless = [x for x in graph.nodes if PlanInfo(x).is_for_speed and facts.nodes[x].storage is not x]
    for node in needless:
        node.replace_all_uses_with(node.all_input_nodes[0])
    return bool(needless)
