"""Common layers leave batch, height and width free in a training step: their derivatives pin no size."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit

WIDTH, BUDGET = 8, 20 << 20
SIZES = ((4, 44, 38), (3, 40, 36), (2, 42, 32), (4, 36, 34))


def resized(mode, rank=2, **options):
    views = {1: lambda x: x.flatten(2), 2: lambda x: x, 3: lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1)}
    return lambda: lambda x: F.interpolate(views[rank](x), mode=mode, **options or {"scale_factor": 2})


def recurrent():
    gru = nn.GRU(WIDTH, 4)
    return lambda x: gru(x[0].permute(1, 2, 0))[0]


QUICK = {
    "group norm": partial(nn.GroupNorm, 2, WIDTH),
    "bilinear": resized("bilinear"),
    "a product that broadcasts": lambda: lambda x: torch.eye(x.shape[2], device=x.device) @ x,
}
LAYERS = QUICK | {
    "batch norm": partial(nn.BatchNorm2d, WIDTH),
    "instance norm": partial(nn.InstanceNorm2d, WIDTH, affine=True),
    "nearest": resized("nearest"),
    "nearest, exact": resized("nearest-exact"),
    "bicubic": resized("bicubic", scale_factor=2, align_corners=True),
    "antialiased": resized("bilinear", scale_factor=0.5, antialias=True),
    "to a fixed size": resized("bilinear", size=(9, 9)),
    "linear": resized("linear", 1),
    "trilinear": resized("trilinear", 3),
    "average pool": partial(nn.AvgPool2d, 2),
    "max pool": partial(nn.MaxPool2d, 3, 2, 1),
    "adaptive pool": partial(nn.AdaptiveAvgPool2d, 7),
    "transposed convolution": partial(nn.ConvTranspose2d, WIDTH, WIDTH, 2, 2),
    "reflection": partial(nn.ReflectionPad2d, 2),
    "pixel shuffle": partial(nn.PixelShuffle, 2),
    "unfold": partial(nn.Unfold, 3),
    "GRU": recurrent,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in LAYERS]
)
def test_the_third_size_needs_no_plan(name, asked):
    torch.manual_seed(0)
    wide, layer = nn.Sequential(nn.Conv2d(WIDTH, 512, 1), nn.Tanh(), nn.Conv2d(512, WIDTH, 1)), LAYERS[name]()

    def loss(x):
        return layer(wide(x)).sin().mean()

    fitted = snugfit.fit(loss, BUDGET)
    for batch, *sides in SIZES:
        x = torch.randn(batch, WIDTH, *sides)
        with snugfit.watch(BUDGET):
            found = (value := fitted(x)), torch.autograd.grad(value, wide[0].weight)
        assert_close(
            found, (value := loss(x), torch.autograd.grad(value, wide[0].weight)), atol=1e-5, rtol=1e-3
        )
    assert len(asked.fits) == 2
