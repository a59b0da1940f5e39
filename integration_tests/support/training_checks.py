"""Runs a training step plainly and fitted, and compares all that a caller could observe."""

import copy
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugfit
from snugfit_kernels._gradients.keyed_mask import keyed_mask_twin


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


def split_dropouts():
    """A context in which a plain model draws the masks that a plan with split dropouts draws."""
    fused = F.scaled_dot_product_attention

    def dropout(x, p=0.5, training=True, inplace=False):
        if not training or not p:
            return x
        *rows, columns = (
            torch.randint(1 << 62, (size, *[1] * (x.ndim - 1 - dim)), device=x.device)
            for dim, size in enumerate(x.shape)
        )
        return x * keyed_mask_twin(sum(rows), columns, p) / (1 - p)

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if not dropout_p or (attn_mask is None and query.is_cuda):
            return fused(query, key, value, attn_mask, dropout_p, is_causal, **options)
        identity = torch.eye(key.shape[-2], dtype=key.dtype, device=key.device).expand(*key.shape[:-1], -1)
        with sdpa_kernel(SDPBackend.MATH):
            weights = fused(query, key, identity, attn_mask, 0.0, is_causal, **options)
        return dropout(weights, dropout_p) @ value

    return mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attention)
