"""Runs a training step plainly and fitted, and compares all that a caller could observe."""

import copy
from dataclasses import dataclass

import torch

import snugfit


@dataclass
class Step:
    loss: torch.Tensor
    gradients: dict
    buffers: dict
    peak_bytes: int
    next_draw: float


def take_step(run, model, *inputs):
    """The weights start with no gradient."""
    model.zero_grad()
    device = next(model.parameters()).device
    torch.manual_seed(1)
    with snugfit.watch(device=device) as usage:
        loss = run(*inputs)
        loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return Step(loss.detach(), gradients, buffers, usage.peak_bytes, torch.rand((), device=device).item())


def assert_same_gradients(found, expected, tolerance=1e-9):
    """Each is compared by its norm. One that is nearly zero is noise, so the largest sets a floor."""
    assert [each is None for each in found.values()] == [each is None for each in expected.values()]
    floor = 1e-3 * max(each.double().norm() for each in expected.values() if each is not None)
    for name, theirs in expected.items():
        if theirs is not None:
            assert found[name].dtype == theirs.dtype
            error = (found[name].double() - theirs.double()).norm() / (theirs.double().norm() + floor)
            assert error <= tolerance, f"{name} is off by {error:.1e}"


def check_step(model, *inputs, share=0.4, tolerance=1e-9, **options):
    """`model` returns a loss. `share` is of eager's measured peak, or "min". Returns the plan."""
    twin = copy.deepcopy(model)
    if inputs[0].is_cuda:  # Libraries take their workspaces once.
        warm = copy.deepcopy(model)
        take_step(warm, warm, *inputs)
    expected = take_step(twin, twin, *inputs)
    budget = share if share == "min" else int(expected.peak_bytes * share)
    fitted = snugfit.fit(model, budget, **options)
    model.zero_grad()
    plan = fitted.plan(*inputs)
    found = take_step(fitted, model, *inputs)
    assert "yield" in plan.code, "the model ran as it is"
    assert found.peak_bytes <= plan.peak_bytes <= (expected.peak_bytes if share == "min" else budget)
    assert expected.peak_bytes <= plan.eager_peak_bytes
    torch.testing.assert_close(found.loss, expected.loss, rtol=tolerance, atol=0)
    assert_same_gradients(found.gradients, expected.gradients, tolerance)
    torch.testing.assert_close(found.buffers, expected.buffers, rtol=tolerance, atol=tolerance)
    assert found.next_draw == expected.next_draw
    return plan
