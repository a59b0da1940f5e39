"""One Evoformer block, 32 sequences × 64 residues, inside its budget."""

import pytest
import torch

import snugfit
from snugfit_models import Evoformer

MIB = 2**20


@pytest.mark.parametrize(("budget", "most_mib"), [("min", 12), ("20MiB", 20), ("25MiB", 25), ("30MiB", 30)])
@torch.no_grad()
def test_it_matches_eager_within_the_budget(budget, most_mib, device):
    torch.manual_seed(0)
    model = Evoformer().to(device).eval()
    inputs = torch.randn(1, 32, 64, 256, device=device), torch.randn(1, 64, 64, 128, device=device)
    originals = [each.clone() for each in inputs]
    with snugfit.watch(device=device) as eager:
        expected = model(*inputs)
    fitted = snugfit.fit(model, budget)
    with snugfit.watch(device=device) as usage:  # The first call, planning included.
        outputs = fitted(*inputs)
    plan = fitted.plan(*inputs)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-4)
    assert usage.peak_bytes <= plan.peak_bytes <= most_mib * MIB < eager.peak_bytes
    assert "for start in range(" in plan.code
    assert all(map(torch.equal, inputs, originals))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "budget_mib"), [(torch.float32, 3000), (torch.bfloat16, 1500)])
@torch.no_grad()
def test_at_full_size_the_prediction_is_tight_and_the_allocator_reserves_little_more(dtype, budget_mib):
    model = Evoformer().to("cuda", dtype).eval()
    inputs = [
        torch.randn(shape, device="cuda", dtype=dtype) for shape in ((1, 300, 800, 256), (1, 800, 800, 128))
    ]
    fitted = snugfit.fit(model, budget_mib * MIB)
    fitted(*inputs)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with snugfit.watch(budget_mib * MIB) as usage:
        fitted(*inputs)
    assert usage.peak_bytes <= fitted.plan(*inputs).peak_bytes <= 1.1 * usage.peak_bytes
    assert usage.reserved_bytes - before <= 1.15 * budget_mib * MIB
