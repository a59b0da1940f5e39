"""Gathers of one tensor's rows that are put side by side become one gather."""

import pytest
import torch
from torch.testing import assert_close

import snugfit


def written_between(x, i, j):
    first = (x := x.clone())[i]
    x.mul_(2)
    return torch.cat([first, x[j]], 1)


JOINED = {
    "two ends": lambda x, i, j: torch.cat([x[i], x[j]], 1),
    "three, by index_select": lambda x, i, j: torch.cat([x.index_select(0, k) for k in (i, j, i // 2)], -1),
    "negative indices": lambda x, i, j: torch.cat([x[i - 53], x.index_select(0, j)], 1),
}
APART = {
    "two sources": lambda x, i, j: torch.cat([x[i], x.sin()[j]], 1),
    "one above the other": lambda x, i, j: torch.cat([x[i], x[j]]),
    "with a third part": lambda x, i, j: torch.cat([x[i], x[j], i[:, None]], 1),
    "indices of two dtypes": lambda x, i, j: torch.cat([x[i], x[j.int()]], 1),
    "a write between them": written_between,
}


@pytest.mark.parametrize("name", [*JOINED, *APART])
def test_results_and_gradients_are_eagers(name, device):
    function, x = (
        (JOINED | APART)[name],
        torch.randn(53, 7, dtype=torch.float64, device=device).requires_grad_(),
    )
    fitted, indices = snugfit.fit(function, "1GiB", fuse=True), torch.randint(53, (2, 101), device=device)
    found, expected = (each(x, *indices) for each in (fitted, function))
    assert torch.equal(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (found, expected)))
    assert ("aten.cat" in fitted.plan(x, *indices).code) == (name in APART)
