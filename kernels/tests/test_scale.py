"""`scale_` against its twin."""

import math

import pytest
import torch
from torch.testing import assert_close

from snugfit_kernels._gradients.scale import scale_, scale_twin

SCALED = "__import__('snugfit_kernels._gradients.scale')._gradients.scale.scale_(tensor, factor) or tensor"


@pytest.mark.parametrize("number", [1.0, 1.001, math.nan])
def test_it_scales_as_its_twin_does(number, run):
    base, factor = torch.randn(1031, 1019, device=run.device), torch.tensor(number, device=run.device)
    for tensor in (base.to(run.half), base.view(-1)[3:].clone(), base.clone().T, base[0, 0].double()):
        scale_twin(expected := tensor.clone(), factor)
        if run.pool:
            tensor = run.pool.submit(eval, SCALED, {"tensor": tensor, "factor": factor}).result()
        else:
            scale_(tensor, factor)
        assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)


def test_a_factor_with_no_plain_memory(device):
    (zero,) = torch.autograd.grad((one := torch.ones((), device=device, requires_grad=True)).sgn(), one)
    for factor, expected in ((zero, 0), (torch.tensor(2j, device=device).conj().imag, -2)):
        scale_(tensor := torch.ones(1 << 20, device=device), factor)
        assert (tensor == expected).all()
