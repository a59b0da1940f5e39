"""A mixture of experts whose tokens are sorted into runs, and multiplied by `_grouped_mm`."""

import pytest
import torch
import torch.nn.functional as F

import snugfit

EXPERTS, WIDTH, HIDDEN = 5, 16, 256


def experts(x, choices, up, down, product):
    chosen, order = choices.sort(stable=True)
    ends = (chosen[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0, dtype=torch.int32)
    gate, value = product(x[order], up.mT, ends).chunk(2, -1)
    return product(F.silu(gate) * value, down.mT, ends)


def one_by_one(rows, weights, ends):
    runs = rows.tensor_split(ends.tolist()[:-1])
    return torch.cat([run @ weight for run, weight in zip(runs, weights, strict=True)])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_is_looped_over_for_any_routing(dtype, trains, device):
    torch.manual_seed(0)
    tokens = 48_017 if device == "cuda" else 3001
    shapes = (tokens, WIDTH), (EXPERTS, 2 * HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)
    operands = [(torch.randn(shape, device=device) / 4).to(dtype) for shape in shapes]
    budget = tokens * 2 * HIDDEN * dtype.itemsize * 3 // 4

    def call(x, up, down, choices, product=torch._grouped_mm):
        result = experts(x, choices, up, down, product)
        return result.square().sum(dtype=torch.promote_types(x.dtype, torch.float32)) if trains else result

    def run(function, dtype, *others):
        given = [each.to(dtype).detach().requires_grad_(trains) for each in operands]
        result = function(*given, *others)
        return torch.autograd.grad(result, given) if trains else [result]

    fitted, spread = snugfit.fit(call, budget), torch.randint(EXPERTS, (tokens,), device=device)
    for choices in (spread, spread // 2 * 2, torch.full_like(spread, 3)):
        exact, eager = run(call, torch.float64, choices, one_by_one), run(call, dtype, choices)
        with snugfit.watch(budget, device=device):
            found = run(fitted, dtype, choices)
        for ours, theirs, right in zip(found, eager, exact, strict=True):
            rounding = 2 * torch.finfo(dtype).eps * right.norm()
            assert (ours - right).norm() <= 2 * (theirs - right).norm() + rounding
