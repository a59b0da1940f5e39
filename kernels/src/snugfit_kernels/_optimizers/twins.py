"""What the optimizer steps mean, in plain operators, and the numbers that a step takes.

A twin's `gradient` is already scaled and in the master's dtype. It is scratch, which the twin overwrites.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Adam:
    step: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool

    @property
    def step_size(self) -> float:
        return self.lr / (1 - self.beta1**self.step)

    @property
    def root_correction(self) -> float:
        return math.sqrt(1 - self.beta2**self.step)


@dataclass(frozen=True)
class Sgd:
    first: bool
    lr: float
    momentum: float
    dampening: float
    nesterov: bool
    weight_decay: float


def adam_twin(
    adam: Adam,
    master: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None = None,
) -> None:
    if adam.weight_decay and adam.decoupled:
        master.mul_(1 - adam.lr * adam.weight_decay)
    elif adam.weight_decay:
        gradient.add_(master, alpha=adam.weight_decay)
    exp_avg.lerp_(gradient, 1 - adam.beta1)
    squares = exp_avg_sq.mul_(adam.beta2).addcmul_(gradient, gradient, value=1 - adam.beta2)
    if max_exp_avg_sq is not None:
        squares = torch.maximum(max_exp_avg_sq, squares, out=max_exp_avg_sq)
    denominator = torch.sqrt(squares, out=gradient).div_(adam.root_correction).add_(adam.eps)
    master.addcdiv_(exp_avg, denominator, value=-adam.step_size)


def sgd_twin(sgd: Sgd, master: Tensor, gradient: Tensor, momentum_buffer: Tensor | None = None) -> None:
    if sgd.weight_decay:
        gradient.add_(master, alpha=sgd.weight_decay)
    if momentum_buffer is not None:
        if sgd.first:
            momentum_buffer.copy_(gradient)
        else:
            momentum_buffer.mul_(sgd.momentum).add_(gradient, alpha=1 - sgd.dampening)
        gradient = gradient.add_(momentum_buffer, alpha=sgd.momentum) if sgd.nesterov else momentum_buffer
    master.add_(gradient, alpha=-sgd.lr)
