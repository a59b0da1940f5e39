"""Tiles that a mask hides are skipped, and many keys for few queries are split. Neither changes a result."""

import math

import pytest
import torch

from snugfit_kernels import attention_twin
from snugfit_kernels._attention.gradients import pull_back
from snugfit_kernels._attention.problem import describe, signature_of
from snugfit_kernels._attention.routes.tiled import TritonRoute

ours = torch.ops.snugfit
pytestmark = pytest.mark.parametrize(
    "run", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
LOWEST = torch.finfo(torch.float32).min


def window(m, queries=70, keys=260):
    """Each query sees forty keys, and none sees the first hundred."""
    distance = torch.arange(keys, device=m.device) - torch.arange(queries, device=m.device)[:, None]
    return (distance >= 100) & (distance < 140)


def results_of(run, call, gradient):
    saved = run(ours.attention_with_statistics.default, *call)
    return saved[0], *pull_back(run, gradient, call, saved, [True] * 3 + [False] * len(call[3]))[:3]


def check(run, m, call):
    leaves = [each.detach().requires_grad_() for each in call[:3]]
    expected = attention_twin(*leaves, *call[3:])
    gradient = m(*expected.shape)
    expected = expected.detach(), *torch.autograd.grad(expected, leaves, gradient)
    torch.testing.assert_close(results_of(run, call, gradient), expected, rtol=0, atol=2e-5, equal_nan=True)


MASKS = {
    "keep": lambda m: {"keep": window(m)},
    "a mild fill": lambda m: {"keep": window(m), "fill": -2.0},
    "a bias": lambda m: {"biases": [m(70, 260).masked_fill(~window(m), -1e9)]},
    "rows that padding empties": lambda m: {
        "biases": [~window(m) * LOWEST / 2, (torch.arange(260, device=m.device) < 150) * LOWEST / 2]
    },
}


@pytest.mark.parametrize("name", MASKS)
def test_a_window(name, maker, run):
    m = maker(torch.float32, run.device)
    check(run, m, m.call((1, 4, 70, 16), 260, **MASKS[name](m)))


def test_hidden_tiles_are_not_read(maker, run):
    m = maker(run.half, run.device)
    call, gradient = m.call((1, 4, 70, 16), 260, keep=window(m)), m(1, 4, 70, 16)
    expected = results_of(run, call, gradient)
    call[2][..., :64, :] = math.nan
    assert all(map(torch.equal, results_of(run, call, gradient), expected))


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_split_keys(fill, maker, run):
    m = maker(torch.float32, run.device)
    keep = m.keep(3, 2100)
    keep[0], keep[1, :1500] = False, False
    call = m.call((2, 3, 5), 2100, keep=keep, fill=fill)
    assert TritonRoute.plan(describe(signature_of(*call[:5]))).splits.count == 3
    found, highest, log_total = run(ours.attention_with_statistics.default, *call)
    scores = (call[0] @ call[1].mT * call[6]).masked_fill(~keep, fill)[:, 1:]
    torch.testing.assert_close(found, attention_twin(*call), equal_nan=True)
    torch.testing.assert_close((highest + log_total * math.log(2))[:, 1:, 0], scores.logsumexp(-1))
