"""Batch, group and instance norm, over an input that is spread across ranks, with the whole input's
statistics.

Each rank takes the moments of its own piece, and all gather those. The backward pass adds up two sums for
each channel, which are also the parameters' gradients. The work on the input is done by the operators that
one device's plans use for these norms, so a rank can recompute, chunk and fuse it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import snugfit_kernels.internal  # noqa: F401
from snugfit.internal.calls import Sealed
from snugfit.internal.sizes import resolved, to_torch
from snugfit.plugin import Cost, OpCall
from snugfit_autoparallel._comm.operators import communicate
from snugfit_autoparallel._comm.rank import Rank

NAMESPACE = "snugfit_shards"
ours = torch.ops.snugfit
# Of the gathered moments: their float64 copies and products.
_WORKSPACES = 8


@dataclass(frozen=True)
class Spread(Sealed):
    """Of the elements that one mean is taken over."""

    rank: Rank
    axes: tuple[int, ...]
    counts: tuple[int, ...]
    """How many of a channel's each rank on `axes` has, in order."""
    groups: int | None
    """With None, each channel is normalised across the batch."""
    eps: float

    @property
    def sizes(self) -> list[int]:
        """`counts`, as torch takes them."""
        return to_torch(resolved(list(self.counts)))

    def zeros(self, source: Tensor, width: int | None) -> list[Tensor]:
        """What an empty piece adds to a pair of statistics."""
        shape = source.shape[1:2] if self.groups is None else (source.shape[0], width or 0)
        return [source.new_zeros(shape, dtype=torch.promote_types(source.dtype, torch.float32))] * 2


class SpreadNorm(torch.autograd.Function):
    """Gives the result, the biased variance and the mean."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor | None, bias: Tensor | None, spread: Spread) -> Any:
        is_empty, groups = not source.numel(), spread.groups
        gathered = torch.stack(
            spread.zeros(source, groups) if is_empty else ours.norm_moments(source, groups)
        )
        for axis in reversed(spread.axes):
            gathered = communicate("all_gather", gathered, axis, spread.rank)
        moments = _combined(gathered, spread.sizes)
        ctx.spread, ctx.dtypes = spread, [None if x is None else x.dtype for x in (weight, bias)]
        ctx.save_for_backward(source, *moments, weight)
        ctx.mark_non_differentiable(*moments)
        result = source.clone() if is_empty else ours.normalise(source, *moments, weight, bias, spread.eps)
        return result, *moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (source, *moments, weight), spread, of_source = ctx.saved_tensors, ctx.spread, None
        given, is_empty = (gradient, source, *moments), not source.numel()
        own = spread.zeros(source, source.shape[1]) if is_empty else ours.norm_sums(*given, spread.eps)
        both = torch.stack(own)
        for axis in spread.axes:
            both = communicate("all_reduce", both, axis, spread.rank)
        totals = both[0], both[1]
        if ctx.needs_input_grad[0]:
            rest = weight, *totals, sum(spread.sizes), spread.eps
            of_source = gradient if is_empty else ours.norm_input_gradient(*given, *rest)
        wanted = zip(totals, ctx.dtypes, ctx.needs_input_grad[1:3], strict=True)
        of_parameters = (
            (x.sum(0).to(dtype) if x.ndim > 1 else x.to(dtype, copy=True)) if flag else None
            for x, dtype, flag in wanted
        )
        return of_source, *of_parameters, None


@torch.library.custom_op(f"{NAMESPACE}::combined_moments", mutates_args=())
def _combined(moments: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """Each rank has two rows. Their deviations are combined, so no large sums are subtracted."""
    variances, means = moments.double().unflatten(0, (len(counts), 2)).unbind(1)
    shares = torch.tensor(counts, dtype=torch.float64).div(max(sum(counts), 1))
    shares = shares.to(moments.device, non_blocking=True).view(-1, *[1] * (means.ndim - 1))
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return variance.to(moments.dtype), mean.to(moments.dtype)


@_combined.register_fake
def _combined_shapes(moments: Tensor, counts: list[int]) -> Any:
    return tuple(moments.new_empty(moments.shape[1:]) for _ in range(2))


def cost_of(call: OpCall) -> Cost:
    return Cost(0, _WORKSPACES * max(8 * call["moments"].numel, 512), is_monotonic=True)
