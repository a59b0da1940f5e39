import pytest
import torch

import snugfit
from snugfit_example.nn import Prototypes, manhattan


def measured(function, *args):
    with snugfit.watch(device="cpu") as usage:
        result = function(*args)
    return result, usage.peak_bytes


@pytest.mark.parametrize("rows", [509, 1])
@torch.no_grad()
def test_the_cost_is_what_the_operator_takes(rows):
    inputs = torch.randn(rows, 5), torch.randn(4099, 5)
    _, peak = measured(manhattan, *inputs)
    assert peak <= snugfit.estimate(manhattan, inputs).peak_bytes <= 1.05 * peak


@pytest.mark.parametrize(("rows", "features"), [(509, 16), (509, 1)])
@torch.no_grad()
def test_the_operator_is_chunked(rows, features):
    model, points = Prototypes(1021, features).double(), torch.randn(rows, features, dtype=torch.float64)
    budget = rows * 1021 * 8 // 4  # A quarter of the operator's result, so it cannot run whole.
    fitted = snugfit.fit(model, budget)
    assert fitted.plan(points).verified
    result, peak = measured(fitted, points)
    assert peak <= budget
    torch.testing.assert_close(result, model(points))


def test_training_keeps_its_budget_and_its_gradients():
    model, points = Prototypes(1021, 4).double(), torch.randn(509, 4, dtype=torch.float64)

    def loss(points):
        return model(points).tanh().square().sum()

    def step(function):
        return torch.autograd.grad(function(points), list(model.parameters()))

    expected = step(loss)
    fitted = snugfit.fit(loss, "min", fuse=True)
    found, peak = measured(step, fitted)
    assert (
        peak <= fitted.plan(points).peak_bytes < 509 * 1021 * 8 // 4
    )  # The operator's result is never whole.
    assert "manhattan" in fitted.plan(points).code
    torch.testing.assert_close(found, expected)


def overwriting(points, centres):
    difference = points[:, None] - centres
    points.mul_(2)
    return difference.abs().sum(-1)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda points, centres: (points[:, None] - centres).abs().sum(-1), True),
        (lambda points, centres: (points[:, None] - centres).abs().sum(1), False),
        (lambda points, centres: (points[:, None] - centres).abs().sum(-1, keepdim=True), False),
        (lambda points, centres: (points[None] - centres).abs().sum(-1), False),
        (lambda points, centres: points[:, None].sub(centres, alpha=2).abs().sum(-1), False),
        (overwriting, False),
    ],
)
@torch.no_grad()
def test_the_rewrite_takes_its_pattern_and_no_other(function, fused):
    points, centres = torch.randn(2, 61, 61, dtype=torch.float64)
    fitted = snugfit.fit(function, "1GiB", fuse=True)
    assert ("manhattan" in fitted.plan(points, centres).code) == fused
    result, peak = measured(fitted, points.clone(), centres)
    expected, eager_peak = measured(function, points.clone(), centres)
    torch.testing.assert_close(result, expected)
    assert not fused or peak < eager_peak / 20
