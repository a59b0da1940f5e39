"""The gradients of torch's fused attention, as one operator."""

import pytest
import torch
import torch.nn.functional as F

from snugfit_kernels._gradients import recomputed


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("least_positions", [1, 100], ids=["in turns", "at once"])
def test_a_groups_heads_give_eagers_gradients(least_positions, is_causal, device, monkeypatch):
    monkeypatch.setattr(recomputed, "_LONG", least_positions)
    torch.manual_seed(0)
    cotangent, query = torch.randn(2, 2, 2, 3, 37, 8, dtype=torch.float64, device=device)
    key, value = torch.randn(2, 2, 2, 37, 8, dtype=torch.float64, device=device)
    leaves = [each.clone().requires_grad_() for each in (query, key, value)]
    options = {"is_causal": is_causal, "scale": 0.3, "enable_gqa": True}
    result = F.scaled_dot_product_attention(leaves[0].flatten(1, 2), *leaves[1:], **options)
    found = recomputed.ATTENTION_GRADIENTS(cotangent, query, key, value, is_causal, 0.3)
    torch.testing.assert_close(found, torch.autograd.grad(result, leaves, cotangent.flatten(1, 2)))
    assert all(each.movedim(-2, 1).is_contiguous() for each in found)
