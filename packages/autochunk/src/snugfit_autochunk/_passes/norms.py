"""Group and instance norm in two passes: statistics of the whole tensor, then an element-wise step.

As one operator they cannot be divided in space, and dividing them anyway gives each tile its own statistics.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from snugfit._graph.layouts import HALF
from snugfit._graph.values import named_arguments
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten

# A norm on a tensor this many times smaller than the peak will never be what a plan must divide.
_NEGLIGIBLE = 32


def split_group_norms(graph: fx.Graph, facts: GraphFacts) -> bool:
    changed, peak = False, facts.peak_bytes
    for op in (aten.group_norm.default, aten.instance_norm.default):
        for node in graph.find_nodes(op="call_function", target=op):
            named, value = named_arguments(op, node.args, node.kwargs), facts.nodes[node].value
            if node.meta.get("needs_gradient"):
                continue  # Its derivative has two passes of its own.
            if value.ndim > 2 and value.nbytes * _NEGLIGIBLE > peak and named.get("running_mean") is None:
                node.replace_all_uses_with(_two_passes(Editor(node, facts), named))
                changed = True
    return changed


def _two_passes(edit: Editor, named: dict[str, Any]) -> fx.Node:
    source = named["input"]
    value = edit.value(source)
    batch, channels, *space = value.shape
    groups = named.get("num_groups", channels)
    wide = torch.float32 if value.dtype in HALF else value.dtype
    grouped = edit.reshape(edit.cast(source, wide), [batch, groups, channels // groups, *space])
    moments = edit(aten.var_mean.correction, grouped, list(range(2, len(space) + 3)), correction=0)
    variance, mean = (
        edit(aten.repeat_interleave.self_int, each, channels // groups, 1) if groups < channels else each
        for each in moments
    )
    weight, bias = (named[name] and edit.cast(named[name], wide) for name in ("weight", "bias"))
    if batch == 1:
        # Batch norm with given statistics is this very step as one kernel, widening as it reads.
        statistics = (edit.reshape(each, [channels]) for each in (mean, variance))
        arguments = source, weight, bias, *statistics, False, 0.0, named["eps"], False
        return edit.one(aten.batch_norm.default, *arguments)
    scale = edit(aten.rsqrt.default, edit(aten.add.Tensor, variance, named["eps"]))
    scale = scale if weight is None else edit(aten.mul.Tensor, scale, weight)
    shift = edit(aten.neg.default, edit(aten.mul.Tensor, mean, scale))
    shift = shift if bias is None else edit(aten.add.Tensor, shift, bias)
    scale, shift = (edit.reshape(each, [batch, channels, *[1] * len(space)]) for each in (scale, shift))
    return edit.cast(edit(aten.add.Tensor, edit(aten.mul.Tensor, source, scale), shift), value.dtype)
