"""Batch, group and instance norm, over an input that is spread across ranks, with the whole input's
statistics.

Each rank takes the moments of its own piece, and all gather those. The work on the input is ordinary
operators, so a rank can recompute and chunk them. The work on the statistics is one operator, which keeps the
graph short.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.plugin import Cost, Derivative, OpCall
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.routes import stacked

NAMESPACE = "snugfit_shards"
# Of the largest operand or result: their float64 copies and products.
_WORKSPACES = 24


class Spread(NamedTuple):
    """Of the elements that one mean is taken over."""

    axes: Sequence[int]
    shares: Sequence[float]
    """Those of the ranks on `axes`, in order."""
    rank: Rank


def normalised(
    source: Tensor, groups: int | None, named: dict[str, Any], spread: Spread
) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the variance. With no `groups`, each channel is normalised across the batch."""
    wide, space = source.to(torch.promote_types(source.dtype, torch.float32)), source.shape[2:]
    if groups is None:
        dims, shape = [0, *range(2, source.ndim)], (1, source.shape[1])
    else:
        wide = wide.unflatten(1, (groups, -1))
        dims, shape = list(range(2, wide.ndim)), (source.shape[0], groups)
    # An empty shard's zeros need a gradient, as the other ranks' moments do.
    own = torch.var_mean(wide, dims, correction=0) if source.numel() else [wide.sum(dims)] * 2
    moments = stacked(torch.stack(own).view(2, *shape), spread.axes, spread.rank)
    options = list(spread.shares), source.shape[1], named["eps"]
    scale, shift, mean, variance = _affine(moments, named["weight"], named["bias"], *options)
    scale, shift = (each.view(*each.shape, *[1] * len(space)) for each in (scale, shift))
    return torch.addcmul(shift, source, scale).to(source.dtype), mean.detach(), variance.detach()


class _Statistics(NamedTuple):
    """In float64. The last dimension but one counts the groups, and the last their channels."""

    shares: Tensor
    deviations: Tensor
    mean: Tensor
    variance: Tensor
    weight: Tensor

    @classmethod
    def of(cls, moments: Tensor, weight: Tensor | None, shares: list[float], channels: int) -> "_Statistics":
        """The ranks' deviations are combined, so no large sums are subtracted."""
        variances, means = moments.double().unsqueeze(-1).unbind(1)
        weights = (
            torch.tensor(shares, dtype=torch.float64).to(moments.device, non_blocking=True).view(-1, 1, 1, 1)
        )
        mean, groups = (weights * means).sum(0), moments.shape[-1]
        variance = (weights * (variances + (means - mean).square())).sum(0)
        factors = mean.new_ones(channels) if weight is None else weight.double()
        return cls(weights, means - mean, mean, variance, factors.view(groups, channels // max(groups, 1)))


@torch.library.custom_op(f"{NAMESPACE}::norm_affine", mutates_args=())
def _affine(
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shares: list[float],
    channels: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each channel's scale and shift, and each group's mean and variance."""
    known = _Statistics.of(moments, weight, shares, channels)
    scale = (known.variance + eps).rsqrt() * known.weight
    shift = (0 if bias is None else bias.view(known.weight.shape)) - known.mean * scale
    results = scale, shift, known.mean, known.variance
    return tuple(each.flatten(1).to(moments.dtype, memory_format=torch.contiguous_format) for each in results)  # type: ignore[return-value]


@_affine.register_fake
def _affine_shapes(moments: Tensor, weight: Any, bias: Any, shares: Any, channels: int, eps: Any) -> Any:
    rows, groups = moments.shape[2:]
    return tuple(moments.new_empty(rows, width) for width in (channels, channels, groups, groups))


@torch.library.custom_op(f"{NAMESPACE}::norm_affine_gradients", mutates_args=())
def _gradients(
    of_scale: Tensor,
    of_shift: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    shares: list[float],
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the moments, the weight and the bias: this rank's summands."""
    known = _Statistics.of(moments, weight, shares, of_scale.shape[1])
    of_scale, of_bias = (x.double().reshape(len(x), *known.weight.shape) for x in (of_scale, of_shift))
    root = (known.variance + eps).rsqrt()
    of_weight = (of_scale - known.mean * of_bias) * root
    of_mean = -(of_bias * root * known.weight).sum(-1, keepdim=True)
    of_variance = -0.5 * root.square() * (of_weight * known.weight).sum(-1, keepdim=True)
    of_moments = known.shares * of_variance, known.shares * (of_mean + 2 * of_variance * known.deviations)
    found = torch.stack(of_moments, 1).squeeze(-1), of_weight.sum(0).flatten(), of_bias.sum(0).flatten()
    return tuple(each.to(moments.dtype) for each in found)  # type: ignore[return-value]


@_gradients.register_fake
def _gradient_shapes(of_scale: Tensor, of_shift: Tensor, moments: Tensor, *_: Any) -> Any:
    return moments.new_empty(moments.shape), *(moments.new_empty(of_scale.shape[1]) for _ in range(2))


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.shares, ctx.eps = inputs[3], inputs[5]
    ctx.save_for_backward(*inputs[:2])


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, of_scale: Tensor, of_shift: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    found = _gradients(of_scale, of_shift, *ctx.saved_tensors, ctx.shares, ctx.eps)
    return (
        *(x if flag else None for x, flag in zip(found, ctx.needs_input_grad, strict=False)),
        None,
        None,
        None,
    )


_affine.register_autograd(_backward, setup_context=_keep)


def derivative_of(call: OpCall) -> Derivative | None:
    def backward(emit: Any, named: dict[str, Any], saved: Any, cotangents: Any, wanted: Any) -> list[Any]:
        op, names = getattr(torch.ops, NAMESPACE).norm_affine_gradients.default, ("moments", "weight", "bias")
        found = emit(op, *cotangents[:2], named["moments"], named["weight"], named["shares"], named["eps"])
        given = [(each, call[name].dtype) for name, each in zip(names, found, strict=True) if named[name]]
        return [emit.cast(*each) if flag else None for each, flag in zip(given, wanted, strict=True)]

    return Derivative(backward, None, Derivative(backward)) if "channels" in call.named() else None


def cost_of(call: OpCall) -> Cost:
    channels = call["channels"] if "channels" in call.named() else call["of_scale"].shape[1]
    elements = max(call["moments"].numel, call["moments"].shape[2] * channels)
    return Cost(0, _WORKSPACES * max(8 * elements, 512), is_monotonic=True)
