"""Plans give layer norms and float32 linear layers to our kernels. On the CPU their twins stand in."""

import pytest
import torch
import torch.nn.functional as F

from snugfit_kernels._layer_norm import rules as layer_norm
from snugfit_kernels._linear import rules as linear

from .checks import check, minimum_of


@pytest.fixture(autouse=True)
def everywhere(monkeypatch):
    monkeypatch.setattr(linear, "has_linear_kernel", lambda dtype, _: dtype == torch.float32)
    monkeypatch.setattr(layer_norm, "has_layer_norm_kernel", lambda *_: True)
    for rules in (linear, layer_norm):
        monkeypatch.setattr(rules, "_FEWEST_ROWS", 100)


CASES = {
    "linear": (lambda x, w, b: F.linear(x, w, b[0]), "linear"),
    "addmm": (lambda x, w, b: torch.addmm(b[0], x[0], w.T), "linear"),
    "einsum": (lambda x, w, b: torch.einsum("bik,bjk->bij", x, w[None]), "linear"),
    "scaled": (lambda x, w, b: torch.addmm(b[0], x[0], w.T, beta=2), None),
    "a bias for each row": (lambda x, w, b: torch.addmm(b, x[0], w.T), None),
    "a new dimension": (lambda x, w, b: x[0] @ w.T[None], None),
    "a vector": (lambda x, w, b: x @ w[0], None),
    "float64": (lambda x, w, b: F.linear(x.double(), w.double()), None),
    "norm": (lambda x, w, b: F.layer_norm(x, [37], w[0], eps=0.1), "layer_norm"),
    "norm of a matrix": (lambda x, w, b: F.layer_norm(x, [131, 37]), None),
}


def operands(device):
    return [torch.randn(shape, device=device) for shape in ((1, 131, 37), (41, 37), (131, 41))]


@pytest.mark.parametrize("name", CASES)
def test_which_calls_get_a_kernel(name, device):
    function, expected = CASES[name]
    code = check(function, operands(device), 1 << 32, fuse=True).plan.code
    found = [each for each in ("linear", "layer_norm") if f"snugfit.{each}" in code]
    assert found == [expected] * bool(expected)


def test_the_smallest_budget_still_works_where_a_workspace_would_not_fit(device):
    def function(x, w):
        return F.linear(x, w)

    inputs = [torch.randn(shape, device=device) for shape in ((4099, 32), (32, 32))]
    least = minimum_of(function, inputs, fuse=True)
    assert "snugfit.linear" not in check(function, inputs, least, fuse=True).plan.code
    assert "snugfit.linear" in check(function, inputs, 2 * least, fuse=True).plan.code
