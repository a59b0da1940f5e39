"""Moves a tensor from one sharding to another, on one rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit.internal.calls import Sealed
from snugfit.internal.sizes import are_equal, from_torch, resolved, to_torch
from snugfit_autoparallel._comm.operators import communicate
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, Placement, ShardingSpec, Split
from snugfit_autoparallel._strategies.consistency import Move, Route, padded_shape


def follow(tensor: Tensor, route: Route, rank: Rank) -> Tensor:
    """This rank's piece after `route`. Not differentiable.

    No steps give `tensor` itself, and slices alone a view of it. Any other result is contiguous, with a
    storage of its own size.
    """
    if not route.steps:
        return tensor
    place = (to_torch(resolved(route.shape)), rank.mesh_shape, rank.coordinate)
    before = route.steps[0].before.local_shape(*place)
    if tensor.shape != before:
        raise ValueError(
            f"The rank at {rank.coordinate} should hold a piece of shape {before} of a tensor "
            f"{route.shape} sharded {route.steps[0].before}, but got {tuple(tensor.shape)}."
        )
    tensor, is_view = _detached(tensor), True
    # One variable holds each buffer in turn, so each dies once the next is made.
    for step in route.steps:
        old, new = step.before.placements[step.axis], step.after.placements[step.axis]
        pieces, after = rank.mesh_shape[step.axis], step.after.local_shape(*place)
        if step.kind == "slice":
            assert isinstance(new, Split)
            start = rank.coordinate[step.axis] * new.piece_length(before[new.dim], pieces)
            if after != before:
                tensor = tensor.narrow(new.dim, min(start, before[new.dim]), after[new.dim])
                tensor = tensor if is_view else _copied(tensor)
        else:
            tensor = _padded(tensor, padded_shape(before, after, old, new, pieces))
            if isinstance(new, Split):
                length = tensor.shape[new.dim] // pieces
                tensor = _moved(tensor.unflatten(new.dim, (pieces, length)), new.dim, 0)
            tensor = tensor.contiguous()
            # Rows are gathered as one tensor, so that a loop over them can reuse its memory.
            is_joined = step.kind == "all_gather" and isinstance(old, Split) and old.dim == 0
            tensor = tensor.unsqueeze(0) if step.kind == "all_gather" and not is_joined else tensor
            tensor = communicate(step.kind, tensor, step.axis, rank)
            if isinstance(old, Split) and not is_joined:
                tensor = _moved(tensor, 0, old.dim).contiguous().flatten(old.dim, old.dim + 1)
            tensor, is_view = _trimmed(tensor, after), False
        before = after
    return tensor


def stacked(tensor: Tensor, axes: Sequence[int], rank: Rank) -> Tensor:
    """The tensors of the ranks on `axes`, along a new first dimension. Each rank's gradient of it is a
    summand."""
    shape = (math.prod(rank.mesh_shape[axis] for axis in axes), *from_torch(tuple(tensor.shape)))

    def spec(split: Sequence[int], rest: Placement) -> ShardingSpec:
        own = (
            Split(0) if on in split else rest if on in axes else REPLICATED
            for on in range(len(rank.mesh_shape))
        )
        return ShardingSpec(tuple(own))

    stages = [(on, axes[: at + 1], axes[:at]) for at, on in enumerate(axes)]
    ahead = (
        Move("all_gather", on, spec(x, REPLICATED), spec(y, REPLICATED), 0) for on, x, y in reversed(stages)
    )
    back = (Move("reduce_scatter", on, spec(y, PARTIAL), spec(x, PARTIAL), 0) for on, x, y in stages)
    forward, backward = (Route(shape, tuple(steps), 0.0) for steps in (ahead, back))
    return redistribute(tensor.unsqueeze(0), forward, backward if tensor.requires_grad else None, rank)


def redistribute(tensor: Tensor, forward: Route, backward: Route | None, rank: Rank) -> Tensor:
    """Follows `forward`. The gradient follows `backward`; with None the result needs no gradient."""
    if backward is None:
        return follow(_detached(tensor), forward, rank)
    if not forward.steps and not backward.steps:
        return tensor
    result: Tensor = _Redistribute.apply(tensor, forward, backward, rank)
    return result


class _Redistribute(torch.autograd.Function, Sealed):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Route, backward: Route, rank: Rank) -> Tensor:
        ctx.route, ctx.rank = backward, rank
        result = follow(tensor, forward, rank)
        # Autograd forbids writing to a view made in here. That protects the input; a new buffer needs none.
        return result.detach() if forward.communicates else result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return follow_back(gradient, ctx.route, ctx.rank), None, None, None


def follow_back(gradient: Tensor, route: Route, rank: Rank) -> Tensor:
    """A gradient may become `.grad`, so it must not pin a larger storage."""
    result = follow(gradient, route, rank)
    return _copied(result) if result.shape != gradient.shape and not route.communicates else result


def _moved(tensor: Tensor, old: int, new: int) -> Tensor:
    return tensor if old == new else tensor.movedim(old, new)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    """False is always safe, so a program for uneven shards serves even ones too."""
    return all(map(are_equal, *from_torch((tuple(tensor.shape), shape))))


def _padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if _has_shape(tensor, shape):
        return tensor
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    amounts = [side for dim in reversed(range(len(shape))) for side in (0, shape[dim] - tensor.shape[dim])]
    return torch.constant_pad_nd(tensor, amounts)


def _trimmed(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if _has_shape(tensor, shape):
        return tensor
    for dim, length in enumerate(shape):
        if not are_equal(*from_torch((tensor.shape[dim], length))):
            tensor = tensor.narrow(dim, 0, length)
    return _copied(tensor)
