"""Group and instance norm in two passes: statistics of the whole tensor, then an element-wise step.

As one operator they cannot be divided in space, and dividing them anyway gives each tile its own statistics.
"""

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.layouts import HALF
from snugfit.plugin import Match, Op, Rewrite
from snugfit_kernels.internal import uses_triton

aten, ours = torch.ops.aten, torch.ops.snugfit

# A norm on a tensor this many times smaller than the peak will never be what a plan must divide.
_NEGLIGIBLE = 32
# From here on generated kernels make both passes, several times as fast as torch's one operator.
_LEAST_FUSED_BYTES = 8 << 20


def _two_passes(edit: Match) -> fx.Node | None:
    named = edit.named()
    source, value = named["input"], edit.value(named["input"])
    # One that needs a gradient has two passes in its derivative.
    if NodeInfo(edit.node).needs_gradient or value.ndim < 3 or named.get("running_mean") is not None:
        return None
    batch, channels, *space = value.shape
    groups = named.get("num_groups", channels)
    if uses_triton(value.device.type) and edit.roughly(value.nbytes) >= _LEAST_FUSED_BYTES:
        statistics = edit(ours.norm_moments.default, source, groups)
        return edit.one(
            ours.normalise.default, source, *statistics, named["weight"], named["bias"], named["eps"]
        )
    if edit.roughly(value.nbytes) * _NEGLIGIBLE <= edit.facts.peak_bytes:
        return None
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
        vectors = (edit.reshape(each, [channels]) for each in (mean, variance))
        arguments = source, weight, bias, *vectors, False, 0.0, named["eps"], False
        return edit.one(aten.batch_norm.default, *arguments)
    scale = edit(aten.rsqrt.default, edit(aten.add.Tensor, variance, named["eps"]))
    scale = scale if weight is None else edit(aten.mul.Tensor, scale, weight)
    shift = edit(aten.neg.default, edit(aten.mul.Tensor, mean, scale))
    shift = shift if bias is None else edit(aten.add.Tensor, shift, bias)
    scale, shift = (edit.reshape(each, [batch, channels, *[1] * len(space)]) for each in (scale, shift))
    return edit.cast(edit(aten.add.Tensor, edit(aten.mul.Tensor, source, scale), shift), value.dtype)


GROUP_NORM = Rewrite(Op([aten.group_norm.default, aten.instance_norm.default]), _two_passes)
