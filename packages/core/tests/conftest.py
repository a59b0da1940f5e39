import warnings

import pytest
import torch
from torch import nn

from snugfit._errors import SnugfitWarning


class Wide(nn.Module):
    """Its hidden layer is 64 times its input, so a budget binds on very small inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 512), nn.Linear(512, 8)
        self.scale = 1.0

    def forward(self, x, flip=False):
        y = self.down(torch.tanh(self.up(x))) * self.scale
        y = y + 1 if self.training else y
        return -y if flip else y


@pytest.fixture
def wide():
    """Needs 4 MiB for 1,009 rows."""
    torch.manual_seed(0)
    return Wide().eval()


@pytest.fixture
def inference():
    """No gradients, and no gap that a test did not ask for."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", SnugfitWarning)
        yield
