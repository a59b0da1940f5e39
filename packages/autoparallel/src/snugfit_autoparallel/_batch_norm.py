"""Batch norm in training, over an input that is spread across ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit_autoparallel._collectives import Rank, all_gather, all_reduce


def synchronised_batch_norm(
    named: dict[str, Any],
    shape: Sequence[int],
    channels: range,
    axes: tuple[int, ...],
    channel_axes: tuple[int, ...],
    rank: Rank,
) -> Tensor:
    """`shape` is that of the whole input, and `channels` are this rank's. `axes` are all that split it."""
    source, count = named["input"], torch.Size(shape).numel() // shape[1]
    mean, variance = _moments(source.detach(), shape[1], channels, count, axes, rank)
    for name, moment in (("running_mean", mean), ("running_var", variance * (count / max(count - 1, 1)))):
        if (running := named[name]) is not None:
            running.copy_(running.to(moment.dtype).lerp(moment, named["momentum"]))
    wide = torch.promote_types(source.dtype, torch.float32)
    mean, variance = (each[channels.start : channels.stop].to(wide) for each in (mean, variance))
    others = tuple(each for each in axes if each not in channel_axes)
    scale = (variance + named["eps"]).rsqrt()
    result: Tensor = _Normalise.apply(
        source, named["weight"], named["bias"], mean, scale, count, others, rank
    )
    return result


def _moments(
    source: Tensor, width: int, channels: range, count: int, axes: tuple[int, ...], rank: Rank
) -> tuple[Tensor, Tensor]:
    """Of every channel. The ranks' deviations are combined, so no large sums are subtracted."""
    own = source.new_zeros((3, len(channels)), dtype=torch.float64)
    if source.numel():
        wide = source.to(torch.promote_types(source.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, _dims(source), correction=0)
        share = torch.full_like(own[0], source.numel() // len(channels) / count)
        own = torch.stack([share, mean.double(), variance.double()])
    padded = torch.nn.functional.pad(own, (channels.start, width - channels.stop))
    shares, means, variances = all_gather(padded, axes, rank).unbind(1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)


def _dims(source: Tensor) -> list[int]:
    return [0, *range(2, source.ndim)]


def _spread(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(len(vector), *[1] * (like.ndim - 2))


class _Normalise(torch.autograd.Function):
    """The gradients of the weight and the bias are this rank's summands."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, *rest: Any
    ) -> Tensor:
        ctx.save_for_backward(source, weight, mean, scale)
        ctx.rest = rest
        result = (source - _spread(mean, source)).mul_(
            _spread(scale if weight is None else scale * weight, source)
        )
        return (result if bias is None else result.add_(_spread(bias, source))).to(source.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (source, weight, mean, scale), (count, axes, rank) = ctx.saved_tensors, ctx.rest
        of_weight = (source - _spread(mean, source)).mul_(gradient).sum(_dims(source)) * scale
        of_bias, of_source = gradient.sum(_dims(source), dtype=scale.dtype), None
        if ctx.needs_input_grad[0]:
            slope, shift = (
                all_reduce(torch.stack([of_weight * scale, of_bias]), axes, rank) / -count
            ).unbind()
            of_source = (source - _spread(mean, source)).mul_(_spread(slope, source))
            of_source.add_(_spread(shift, source)).add_(gradient)
            of_source = of_source.mul_(_spread(scale if weight is None else scale * weight, source)).to(
                source.dtype
            )
        wanted = zip((of_source, of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return *(each if flag else None for each, flag in wanted), *[None] * 5
