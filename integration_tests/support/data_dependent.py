"""A model with room for a step that depends on data, and how its calls are measured."""

import torch
from torch import nn

import snugfit

BUDGET = 5 << 20


class Around(nn.Module):
    """Needs 16 MiB for 4,001 rows."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.after = (
            nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)) for _ in "12"
        )
        self.middle = middle

    def forward(self, x):
        return self.after(self.middle(self.before(x), x))


def outcome(function, model, x, device):
    model.zero_grad()
    with snugfit.watch(device=device) as usage:
        result = function(x)
        if result.requires_grad:
            result.backward()
    return [result, *(each.grad for each in model.parameters())], usage.peak_bytes
