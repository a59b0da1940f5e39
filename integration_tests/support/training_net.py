"""A small residual network with a slot in each block, for tests of what a training step means."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from training_checks import take_step

WIDTH = 24


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.middle = middle

    def forward(self, x):
        return x + self.middle(self.down(F.gelu(self.up(x))))


class Net(nn.Module):
    def __init__(self, middle=nn.Identity, device="cpu", dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(middle()) for _ in range(4)))
        self.to(device, dtype)

    def forward(self, x):
        return self.blocks(self.first(x)).sin().mean()


def batch(device="cpu", dtype=torch.float64):
    return torch.randn(1009 if device == "cpu" else 100_003, WIDTH, device=device, dtype=dtype)


def tight(model, x, share=0.4):
    twin = copy.deepcopy(model)
    return int(take_step(twin, twin, x).peak_bytes * share)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}
