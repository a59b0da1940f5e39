"""What the ranks do together before an optimizer's step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit.internal.ranks import local_of
from snugfit_autoparallel._comm.courier import Courier, Purpose

# As in torch.nn.utils.clip_grad_norm_.
_EPSILON = 1e-6


def before_step(
    courier: Courier, max_norm: float | None, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> Any:
    """An optimizer's hook. A closure makes the gradients, so it must run first."""

    def prepare(closure: Callable[[], Any] | None) -> Any:
        loss = None if closure is None else closure()
        courier.meet(Purpose.TAKING_AN_OPTIMIZER_STEP)
        if max_norm is not None:
            vars(optimizer)["grad_norm"] = _clip(courier, optimizer, max_norm)
        return loss

    if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is None:
        return prepare(None)
    return args[:1], {"closure": partial(prepare, closure)}


def _clip(courier: Courier, optimizer: torch.optim.Optimizer, max_norm: float) -> float:
    """DTensor's own norm cannot add gradients on the host to those on the device."""
    weights = (each for group in optimizer.param_groups for each in group["params"])
    gradients = [local_of(each.grad) for each in weights if each.grad is not None]
    # Every rank has all of a scalar.
    counted = [each for each in gradients if each.numel() and (each.ndim or courier.channel.rank == 0)]
    norm = sum(courier.channel.collect(float(torch.nn.utils.get_total_norm(counted)) ** 2)) ** 0.5
    if not (factor := max_norm / (norm + _EPSILON)) >= 1:
        for each in gradients:
            each.mul_(factor)
    return float(norm)
