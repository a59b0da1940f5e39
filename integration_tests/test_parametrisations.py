"""`parametrize.cached()` keeps a model's tensors in torch's own globals, which a trace must not spoil."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import snugfit


class Net(nn.Module):
    def __init__(self, caches):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = parametrizations.weight_norm(nn.Linear(4, 64)), nn.Linear(64, 4)
        self.caches = caches
        parametrizations.spectral_norm(self.down)  # Each time that it runs, it changes its buffers.

    def forward(self, x):
        with parametrize.cached() if self.caches else nullcontext():
            return self.down(self.up(x).tanh()).square().mean() + self.down.weight.sum()


@pytest.mark.parametrize("budget", ["1GiB", "300KiB"])
@pytest.mark.parametrize("inside", [False, True])
def test_cached_weights_keep_their_gradients(inside, budget, asked):
    model, plain, x = Net(inside).double(), Net(inside).double(), torch.randn(601, 4).double()
    fitted = snugfit.fit(model, budget)
    for is_cached in (False, not inside, not inside, False):
        for each in (fitted, plain):
            each.zero_grad()
            with parametrize.cached() if is_cached else nullcontext():
                (each(x) + each(2 * x)).backward()
        assert_close([w.grad for w in model.parameters()], [w.grad for w in plain.parameters()])
        assert_close(model.state_dict(), plain.state_dict())
    assert asked.captures <= (2 if inside else 6)
