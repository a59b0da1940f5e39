"""Batch norm in training, over an input that is spread across ranks.

The work on the input is ordinary operators that save only it, so a rank can recompute and chunk them. The
work on the channels' statistics is one operator, which keeps the graph short.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit_autoparallel._lower.collectives import Rank, all_gather, all_reduce


class NormLayout(NamedTuple):
    """It crosses the dispatcher as JSON."""

    width: int
    start: int
    """This rank's first channel."""
    share: float
    """This rank's, of each of its channels' elements."""
    elements: int
    """Of a channel, on all ranks."""
    eps: float
    axes: Sequence[int]
    """The mesh axes that split the input."""
    summed_axes: Sequence[int]
    """Those of them that do not split the channels."""
    rank: Any


def synchronised_batch_norm(named: dict[str, Any], layout: NormLayout) -> Tensor:
    source = named["input"]
    wide, dims = source.to(torch.promote_types(source.dtype, torch.float32)), [0, *range(2, source.ndim)]
    # An empty shard's zeros need a gradient, as the other ranks' moments do.
    moments = (
        torch.var_mean(wide, dims, correction=0, keepdim=True)
        if source.numel()
        else [wide.sum(dims, True)] * 2
    )
    text = json.dumps(layout._replace(rank=astuple(layout.rank)))
    scale, shift, mean, variance = _affine(*moments, named["weight"], named["bias"], text)
    for name, moment in (("running_mean", mean), ("running_var", variance)):
        if (running := named[name]) is not None:
            # Torch's own kernel saves these, and its update does not count as a write.
            running.data.lerp_(moment.detach().to(running.dtype), named["momentum"])
    return torch.addcmul(shift, source, scale).to(source.dtype)


@functools.cache
def _parsed(text: str) -> NormLayout:
    *fields, rank = json.loads(text)
    return NormLayout._make([*fields, Rank(*map(tuple, rank))])


@torch.library.custom_op("snugfit_collectives::batch_norm_affine", mutates_args=())
def _affine(
    own_variance: Tensor, own_mean: Tensor, weight: Tensor | None, bias: Tensor | None, text: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """This rank's scale and shift, and every channel's mean and unbiased variance, in float64.

    The ranks' deviations are combined, so no large sums are subtracted.
    """
    layout = _parsed(text)
    own = slice(layout.start, layout.start + own_mean.numel())
    rows = own_mean.new_zeros((3, layout.width), dtype=torch.float64)
    rows[0, own], rows[1, own], rows[2, own] = layout.share, own_mean.flatten(), own_variance.flatten()
    shares, means, variances = all_gather(rows, layout.axes, layout.rank).unbind(1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    scale = (variance[own] + layout.eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean[own] * scale
    scale, shift = (each.to(own_mean.dtype).view(own_mean.shape) for each in (scale, shift))
    return scale, shift, mean, variance * (layout.elements / (layout.elements - 1))


@_affine.register_fake
def _affine_shapes(variance: Tensor, mean: Tensor, weight: Any, bias: Any, text: str) -> tuple[Tensor, ...]:
    whole = (mean.new_empty(_parsed(text).width, dtype=torch.float64) for _ in range(2))
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape), *whole


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.layout = _parsed(inputs[4])
    ctx.save_for_backward(*inputs[1:3], *output[2:])


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, of_scale: Tensor, of_shift: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """Those of the weight and the bias are this rank's summands."""
    (own_mean, weight, mean, variance), layout = ctx.saved_tensors, ctx.layout
    own, of_bias = slice(layout.start, layout.start + own_mean.numel()), of_shift.flatten().double()
    root = (variance[own] * ((layout.elements - 1) / layout.elements) + layout.eps).rsqrt()
    of_weight = (of_scale.flatten() - mean[own] * of_bias) * root
    scale = root if weight is None else root * weight
    summands = torch.stack([-of_bias * scale, -0.5 * of_weight * scale * root])
    of_mean, of_variance = all_reduce(summands, layout.summed_axes, layout.rank) * layout.share
    of_mean = of_mean + 2 * of_variance * (own_mean.flatten() - mean[own])
    found = of_variance.view(own_mean.shape), of_mean.view(own_mean.shape), of_weight, of_bias
    return *(each if flag else None for each, flag in zip(found, ctx.needs_input_grad, strict=False)), None


_affine.register_autograd(_gradients, setup_context=_keep)
