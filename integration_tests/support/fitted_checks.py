"""Calls a function plainly and in a share of its measured peak, and compares results and gradients."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import snugfit


def measured(call, inputs, leaves):
    """With `leaves`, a backward pass from each result that has a gradient is inside the measurement."""
    device = next(each for each in tree_leaves(inputs) if isinstance(each, torch.Tensor)).device
    torch.manual_seed(1)
    with torch.set_grad_enabled(bool(leaves)), snugfit.watch(device=device) as usage:
        result = call(*inputs)
        roots = [each for each in tree_leaves(result) if leaves and each.requires_grad]
        loss = sum(each.sin().sum() for each in roots)
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if leaves else ()
    return (result, gradients), usage.peak_bytes


def check(function, inputs, leaves=(), share=0.25, tolerance=1e-8):
    """Returns the fitted function."""
    leaves = list(leaves)
    measured(function, inputs, leaves)  # Libraries take their workspaces.
    expected, plain = measured(function, inputs, leaves)
    fitted = snugfit.fit(function, budget := int(plain * share))
    for _ in range(2):
        found, peak = measured(fitted, inputs, leaves)
        assert_close(found, expected, rtol=tolerance, atol=tolerance)
        for ours, theirs in zip(tree_leaves(found[0]), tree_leaves(expected[0]), strict=True):
            assert (type(ours), ours.requires_grad) == (type(theirs), theirs.requires_grad)
        assert peak <= budget
    return fitted
