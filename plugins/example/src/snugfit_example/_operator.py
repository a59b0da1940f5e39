"""The distance of every point from every centre, as a custom operator."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("snugfit_example::manhattan", mutates_args=())
def manhattan(points: Tensor, centres: Tensor) -> Tensor:
    """`(points[:, None] - centres).abs().sum(-1)`, without its three-dimensional tensors."""
    total = points.new_zeros(len(points), len(centres))
    step = torch.empty_like(total)
    for across, down in zip(points.unbind(1), centres.unbind(1), strict=True):
        total += torch.sub(across[:, None], down, out=step).abs_()
    return total


@manhattan.register_fake
def _shape(points: Tensor, centres: Tensor) -> Tensor:
    return points.new_empty(len(points), len(centres))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    points, centres = ctx.saved_tensors
    of_points, of_centres = torch.empty_like(points), torch.empty_like(centres)
    for at in range(points.shape[1]):
        step = (points[:, at, None] - centres[:, at]).sign_().mul_(gradient)
        of_points[:, at], of_centres[:, at] = step.sum(1), -step.sum(0)
    return of_points, of_centres


manhattan.register_autograd(_backward, setup_context=_save)
MANHATTAN = torch.ops.snugfit_example.manhattan.default
