"""The rules against the library's real kernels."""

import pytest
import torch
from torch import nn

import snugfit
from fitted_checks import check, measured

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


def layer(inner, outer, dtype, twice, device):
    made = bnb.nn.Linear4bit(inner, outer, True, dtype, compress_statistics=twice, quant_type="nf4")
    made.bias = nn.Parameter(made.bias.to(dtype), requires_grad=False)
    return made.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize(("rows", "has_gaps"), [(3, False), (1009, False), (1009, True)])
def test_the_estimate_bounds_the_measured_peak(rows, has_gaps, twice, dtype, device):
    linear = layer(512, 1024, dtype, twice, device)
    x = torch.randn(rows, 2, 512, dtype=dtype, device=device, requires_grad=True)

    def loss(x):
        return linear(x.transpose(0, 1) if has_gaps else x).float().mean()

    measured(loss, [x], [x])
    for leaves in ([], [x]):
        with torch.set_grad_enabled(bool(leaves)):
            estimate = snugfit.estimate(loss, (x,))
        assert estimate.verified
        assert measured(loss, [x], leaves)[1] <= estimate.peak_bytes + 4096  # The caller's loss is apart.


@pytest.mark.parametrize("rows", [3, 1009])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_estimate_bounds_an_8_bit_product(rows, dtype, device):
    x, weight = (torch.randn(count, 512, device=device).half() for count in (rows, 1024))
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight)

    def product(x):
        own, own_scales, _ = bnb.functional.int8_vectorwise_quant(x)
        return torch.ops.bitsandbytes.int8_scaled_mm(own, codes, own_scales, scales, dtype=dtype)

    for function in (product, lambda x: bnb.functional.int8_vectorwise_quant(x)[0]):
        measured(function, [x], [])
        estimate = snugfit.estimate(function, (x,))
        assert estimate.verified and measured(function, [x], [])[1] <= estimate.peak_bytes


@pytest.mark.parametrize("trains", [False, True])
def test_a_loop_crosses_quantised_layers(trains, device):
    up, down = (layer(*sizes, torch.float32, True, device) for sizes in ((64, 1024), (1024, 64)))
    first, x = (
        nn.Linear(4, 64, device=device),
        torch.randn(40_009 if device == "cuda" else 4001, 4, device=device),
    )
    check(lambda x: down(up(first(x)).tanh()).square().mean(), [x], [first.weight] * trains, 0.15, 1e-4)
