"""The optimizers that have a fused update: the state of each, and its step over flat pieces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit_kernels.internal import Adam, Sgd, optimizer_step

Rows = Mapping[str, torch.Tensor]
"""Pieces of "values", "gradients" and the rows of state, all on one device."""
Settings = Mapping[str, Any]
Step = Callable[[Rows], None]


@dataclass(frozen=True)
class Rule:
    state: Callable[[Settings], tuple[str, ...]]
    """The rows that a parameter group needs, named as torch names them."""
    numbers: Callable[[Settings, int], Adam | Sgd]
    has_step_count: bool

    def step(self, group: Settings, number: int, factor: float) -> Step:
        """From a group as it is now, the number of this step, and a factor for the gradients."""
        numbers, names = self.numbers(group, number), self.state(group)
        scale = -factor if group["maximize"] else factor

        def step(rows: Rows) -> None:
            master, rounded = (rows["master"], rows["values"]) if "master" in rows else (rows["values"], None)
            state = (rows[name] for name in names)
            optimizer_step(numbers, master, rows["gradients"], *state, rounded=rounded, gradient_scale=scale)

        return step


def _adam(group: Settings, number: int) -> Adam:
    lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    return Adam(number, lr, beta1, beta2, eps, decay, group["decoupled_weight_decay"])


def _sgd(group: Settings, number: int) -> Sgd:
    floats = {name: float(group[name]) for name in ("lr", "momentum", "dampening", "weight_decay")}
    return Sgd(first=number == 1, nesterov=group["nesterov"], **floats)


_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
ADAM: Rule = Rule(lambda group: _MOMENTS[: 3 if group["amsgrad"] else 2], _adam, has_step_count=True)
SGD: Rule = Rule(lambda group: ("momentum_buffer",) if group["momentum"] else (), _sgd, has_step_count=False)
RULES = {torch.optim.Adam: ADAM, torch.optim.AdamW: ADAM, torch.optim.SGD: SGD}


def rule_for(optimizer: torch.optim.Optimizer) -> Rule | None:
    """None where its own `step` must run, as for a subclass."""
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise SnugfitError("An optimizer with differentiable=True cannot be offloaded.")
    return RULES.get(type(optimizer))
