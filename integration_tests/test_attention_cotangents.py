"""Torch 2.11 runs cuDNN's backward plan for one layout of a cotangent on the next one too."""

import pytest
import torch
import torch.nn.functional as F

import snugfit


def attended(*operands):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands)).transpose(1, 2).flatten(2)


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
