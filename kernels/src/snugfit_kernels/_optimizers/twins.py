"""What the optimizer steps mean, in plain operators, and the numbers that a step takes.

A twin's `gradient` is already scaled and in the master's dtype. It is scratch, which the twin overwrites.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Adam:
    """`torch.optim.Adam`, or `AdamW` if `decoupled`. `step` counts from 1."""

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

    @property
    def kernel_arguments(self) -> tuple[float, ...]:
        decay = (0, 1 - self.lr * self.weight_decay) if self.decoupled else (self.weight_decay, 1)
        averaging = (self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2)
        return (*decay, *averaging, self.root_correction, self.eps, self.step_size)


@dataclass(frozen=True)
class Sgd:
    """`torch.optim.SGD`. `first` says that the buffer holds no value yet. Without momentum it is not used."""

    first: bool
    lr: float
    momentum: float
    dampening: float
    nesterov: bool
    weight_decay: float

    @property
    def kernel_arguments(self) -> tuple[float, ...]:
        return (self.weight_decay, self.momentum, 1 - self.dampening, self.lr, self.first, self.nesterov)


def adam_twin(adam: Adam, master: Tensor, gradient: Tensor, *state: Tensor) -> None:
    exp_avg, exp_avg_sq, *highest = state
    if adam.weight_decay and adam.decoupled:
        master.mul_(1 - adam.lr * adam.weight_decay)
    elif adam.weight_decay:
        gradient.add_(master, alpha=adam.weight_decay)
    exp_avg.lerp_(gradient, 1 - adam.beta1)
    squares = exp_avg_sq.mul_(adam.beta2).addcmul_(gradient, gradient, value=1 - adam.beta2)
    if highest:
        squares = torch.maximum(highest[0], squares, out=highest[0])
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
