"""An activation that is spelled out becomes one call on CUDA."""

import math

import pytest
import torch

from snugfit_autochunk._rewrite import fused_activations

from .checks import check


def inner(x, factor=0.044715):
    return math.sqrt(2 / math.pi) * (x + factor * x**3)


def _written(x):
    gate = x.sigmoid()
    return x.add_(1) * gate


CASES = {
    "GPT-2's": (lambda x: 0.5 * x * (1.0 + inner(x).tanh()) * 3, "gelu"),
    "nested": (lambda x: x * 0.5 * (1 + (0.79788456 * x * (1 + 0.044715 * x * x)).tanh()), "gelu"),
    "erf": (lambda x: (y := x + 1) * 0.5 * (1 + (y / math.sqrt(2)).erf()), "gelu"),
    "silu": (lambda x: x.sigmoid() * x, "silu"),
    "another constant": (lambda x: 0.5 * x * (1.0 + inner(x, 0.04472).tanh()), None),
    "another slope": (lambda x: x * (1.702 * x).sigmoid(), None),
    "another tensor": (lambda x: x.cos() * x.sigmoid(), None),
    "clamped": (lambda x: x.clamp(max=1e9) * x.sigmoid(), None),
    "read again": (lambda x: (x * (gate := x.sigmoid()), gate), None),
    "written": (_written, None),
}


@pytest.mark.parametrize("name", CASES)
def test_only_an_activation_is_fused(name, device, monkeypatch):
    monkeypatch.setattr(fused_activations, "_FUSED_ON", (device,))
    function, expected = CASES[name]
    code = check(function, [3 * torch.randn(37, 37, device=device)], 1 << 32, fuse=True).plan.code
    assert [each for each in ("gelu", "silu") if each in code] == [expected] * bool(expected)
