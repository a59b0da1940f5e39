"""Torch 2.11 runs cuDNN's backward plan for one layout of a cotangent on the next one too."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import snugfit


def attended(*operands, dropout_p=0.0):
    by_heads = (each.transpose(1, 2) for each in operands)
    return F.scaled_dot_product_attention(*by_heads, dropout_p=dropout_p).transpose(1, 2).flatten(2)


def with_gaps(query, key, value, weights):
    """The attention's cotangent is a slice of a wider one."""
    return (torch.cat([attended(query, key, value), query.flatten(2)], -1) * weights).float().sum()


def both(query, key, value, weights):
    dense = (attended(query / 2, key, value) * weights[..., ::2]).float()
    return with_gaps(query, key, value, weights) + dense.repeat(16, 1, 1).sin().sum() / 16


def gradients(function, inputs, weights):
    leaves = [each.detach().requires_grad_() for each in inputs]
    with snugfit.watch(device=weights.device) as usage:
        found = torch.autograd.grad(function(*leaves, weights), leaves)
    return found, usage.peak_bytes


@pytest.mark.parametrize("share", [0.6, 0.3])
def test_attentions_of_one_shape_with_other_cotangents_after_an_eager_step(share, device):
    torch.manual_seed(0)
    inputs = [torch.randn(4, 587, 2, 64, device=device).bfloat16() for _ in "qkv"]
    weights = torch.randn(4, 587, 256, device=device).bfloat16()
    gradients(with_gaps, inputs, weights)
    exact, eager_peak = gradients(both, [each.float() for each in inputs], weights.float())
    found, peak = gradients(snugfit.fit(both, budget := int(share * eager_peak)), inputs, weights)
    assert peak <= budget
    for ours, truth in zip(found, exact, strict=True):
        assert (ours - truth).norm() <= 0.02 * truth.norm()


def with_dropout(query, key, value, weights, dropout_p, has_gaps):
    found = attended(query, key, value, dropout_p=dropout_p)
    found = torch.cat([found, found.detach()], -1)[..., :128] if has_gaps else found
    return (found * weights).float().repeat(16, 1, 1).sin().sum() / 16


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.1, 0.25, 0.5])
def test_with_dropout_a_plan_also_draws_as_that_eager_step_did(dropout_p):
    *inputs, weights = [torch.randn(4, 512, 2, 64, device="cuda").bfloat16() for _ in range(4)]
    function, weights = partial(with_dropout, dropout_p=dropout_p), weights.flatten(2)
    torch.manual_seed(0)
    expected, eager_peak = gradients(partial(function, has_gaps=True), inputs, weights)
    torch.manual_seed(0)
    fitted = snugfit.fit(partial(function, has_gaps=False), budget := eager_peak // 2)
    found, peak = gradients(fitted, inputs, weights)
    assert peak <= budget
    for ours, truth in zip(found, expected, strict=True):
        assert (ours - truth).norm() <= 0.01 * truth.norm()
