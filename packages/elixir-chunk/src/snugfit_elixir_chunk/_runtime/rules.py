"""The optimizers that can be offloaded: the state of each, and its step over flat pieces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit_kernels.internal import adam_step, sgd_step

Rows = Mapping[str, torch.Tensor]
"""Pieces of "values", "gradients" and the rows of state, all on one device."""
Settings = Mapping[str, Any]
Step = Callable[[Rows], None]


@dataclass(frozen=True)
class Rule:
    state: Callable[[Settings], tuple[str, ...]]
    """The rows that a parameter group needs, named as torch names them."""
    step: Callable[[Settings, int, float], Step]
    """From a group as it is now, the number of this step, and a factor for the gradients."""
    has_step_count: bool


def _master_and_rounded(rows: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (rows["master"], rows["values"]) if "master" in rows else (rows["values"], None)


def _adam(group: Settings, number: int, factor: float) -> Step:
    settings: dict[str, Any] = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
    settings.update(betas=tuple(map(float, group["betas"])), decoupled=group["decoupled_weight_decay"])
    settings.update(step=number, gradient_scale=-factor if group["maximize"] else factor)
    names = ADAM.state(group)

    def step(rows: Rows) -> None:
        master, rounded = _master_and_rounded(rows)
        adam_step(master, rows["gradients"], *(rows[name] for name in names), rounded=rounded, **settings)

    return step


def _sgd(group: Settings, number: int, factor: float) -> Step:
    settings: dict[str, Any] = {n: float(group[n]) for n in ("lr", "momentum", "dampening", "weight_decay")}
    settings.update(first=number == 1, nesterov=group["nesterov"])
    settings.update(gradient_scale=-factor if group["maximize"] else factor)
    names = SGD.state(group)

    def step(rows: Rows) -> None:
        master, rounded = _master_and_rounded(rows)
        sgd_step(master, rows["gradients"], *(rows[name] for name in names), rounded=rounded, **settings)

    return step


_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
ADAM: Rule = Rule(lambda group: _MOMENTS[: 3 if group["amsgrad"] else 2], _adam, has_step_count=True)
SGD: Rule = Rule(lambda group: ("momentum_buffer",) if group["momentum"] else (), _sgd, has_step_count=False)
_RULES = {torch.optim.Adam: ADAM, torch.optim.AdamW: ADAM, torch.optim.SGD: SGD}


def rule_for(optimizer: torch.optim.Optimizer) -> Rule:
    cls = type(optimizer)
    if cls not in _RULES:
        raise SnugfitError(
            f"{cls.__module__}.{cls.__qualname__} cannot be offloaded. Use torch.optim's Adam, AdamW or SGD."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise SnugfitError("An optimizer with differentiable=True cannot be offloaded.")
    return _RULES[cls]
