"""A model that calls the operator."""

import torch
from torch import Tensor, nn

from snugfit.plugin import ModelSource
from snugfit_example._operator import MANHATTAN


class Prototypes(nn.Module):
    """Gives each point the labels of the centres that are near it."""

    def __init__(self, centres: int = 2048, features: int = 16, labels: int = 8) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(centres, features))
        self.labels = nn.Parameter(torch.randn(centres, labels))

    def forward(self, points: Tensor) -> Tensor:
        distances: Tensor = MANHATTAN(points, self.centres)
        return (-distances).softmax(-1) @ self.labels


SOURCE = ModelSource(
    build=Prototypes,
    sizes={"points": 1024},
    make_inputs=lambda sizes: ((torch.randn(sizes["points"], 16),), {}),
)
