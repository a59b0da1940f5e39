"""The derivatives of `cumprod`, which has a formula of its own for zeros, and of recurrent layers."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit


@pytest.mark.parametrize("dim", [0, -1])
def test_zeros_get_autograds_gradient(dim):
    x = torch.randn(40, 9, dtype=torch.float64)
    x = x.masked_fill(x.abs() < 0.1, 0).requires_grad_()

    def loss(x):
        return (x.cumprod(dim) + 1).sin().sum()

    fitted = snugfit.fit(loss, "1GiB", fuse=True)
    assert "yield" in fitted.plan(x).code
    assert_close(torch.autograd.grad(fitted(x), x), torch.autograd.grad(loss(x), x))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [(torch.complex128, None), (torch.float32, torch.float64)],
)
def test_other_dtypes_get_it_too_in_few_operators(given, dtype):
    x = (
        (torch.randn(3, 700, dtype=given) / 50 + 1)
        .index_fill_(1, torch.tensor([600, 650]), 0)
        .requires_grad_()
    )

    def loss(x, dtype=dtype):
        return (x.cumprod(1, dtype=dtype) + 1).sin().abs().sum()

    fitted = snugfit.fit(loss, "1GiB", fuse=True)
    assert "yield" in (code := fitted.plan(x).code) and len(code.splitlines()) < 100
    expected = loss(x.to(dtype), None)  # With zeros, torch 2.11's own formula cannot widen.
    assert_close(torch.autograd.grad(fitted(x), x), torch.autograd.grad(expected, x))


def test_a_formula_that_goes_index_by_index_is_left_to_autograd():
    """That of `vander` is, in torch 2.11."""
    x = torch.rand(30, dtype=torch.float64, requires_grad=True)

    def loss(x):
        return torch.linalg.vander(x, N=200).sin().sum()

    fitted = snugfit.fit(loss, "1GiB", fuse=True)
    assert len(fitted.plan(x).code.splitlines()) < 100
    assert_close(torch.autograd.grad(fitted(x), x), torch.autograd.grad(loss(x), x))


def test_a_long_dimension_takes_few_operators_and_the_estimate_covers_zeros():
    x = (torch.rand(8, 4001) + 0.5).index_fill_(1, torch.tensor([7, 90]), 0).requires_grad_()

    def loss(x):
        return x.cumprod(1).sin().sum()

    assert len(snugfit.fit(loss, "1GiB", fuse=True).plan(x).code.splitlines()) < 100
    estimate = snugfit.estimate(loss, (x,))
    with snugfit.watch() as usage:
        loss(x).backward()
    assert usage.peak_bytes <= estimate.peak_bytes


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu", bias=False)])
def test_a_recurrent_layers_pieces_give_every_gradient(kind):
    layer = kind(3, 16, 2).double()
    x, first = (torch.randn(size, 2003, width).double().requires_grad_() for size, width in ((9, 3), (2, 16)))
    leaves = [x, first, *layer.parameters()]

    def loss(x):
        outputs, last = layer(x, (first, first.cos()) if kind is nn.LSTM else first)
        return outputs.sin().sum() + last[-1].square().sum()

    fitted = snugfit.fit(loss, snugfit.estimate(loss, (x,)).peak_bytes // 2)
    assert "recurrent_gradients" in fitted.plan(x).code
    assert_close(torch.autograd.grad(fitted(x), leaves), torch.autograd.grad(loss(x), leaves))
