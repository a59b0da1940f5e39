"""A size that was never traced runs as it is only where the model provably takes a path that fits."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.usefixtures("inference")

# Each is false for 64 and 128 rows, and for most lengths beyond, but true for 1,001.
RARE = {
    "remainder": lambda x: x.shape[0] % 8 == 1 and x.shape[0] % 7 == 0,
    "one length": lambda x: x.size(0) == 1001,
    "a range": lambda x: 900 < x.size()[-2] < 1100,
    "len": lambda x: len(x) == 1001,
    "numel": lambda x: x.numel() == 1001 * 16,
    "nbytes": lambda x: x.nbytes == 1001 * 64,
    "Size.numel": lambda x: x.shape[:1].numel() == 1001,
    "stride": lambda x: x.T.contiguous().stride(0) == 1001,
    "a set": lambda x: x.shape[0] in {1001, 5},
    "a table": lambda x: {1001: True}.get(x.shape[0], False),
    "float": lambda x: 0.5 * x.shape[0] == 500.5,
    "a root": lambda x: 31.63 < math.sqrt(x.shape[0]) < 31.65,
    "a quotient": lambda x: math.ceil(x.shape[0] / 3) == 334,
    "math": lambda x: math.gcd(x.shape[0], 143) == 143,
    "numpy": lambda x: np.prod(x.shape) == 1001 * 16,
    "text": lambda x: f"{x.shape[0]:d}" == "1001",
    "a later tensor": lambda x: torch.cat([x, x, x[:3]]).shape[0] == 2005,
    "a rounded size": lambda x: x[::2].shape[0] == 501,
    "sizes that differ": lambda x: x[1::2].repeat(2, 1).shape != x.shape and x.shape[0] < 1100,
    "through a tensor": lambda x: bool(torch.tensor(x.shape[0]) % 143 == 0),
    "the sum of a mask": lambda x: int(torch.ones(x.shape[0]).sum()) == 1001,
}


@pytest.mark.parametrize("name", RARE)
def test_a_branch_on_a_size_is_never_skipped(name):
    def model(x):
        return (x @ x.T / 4).softmax(-1) @ x if RARE[name](x) else x.tanh()

    fitted, x = snugfit.fit(model, "2MiB"), torch.randn(1001, 16)
    fitted(x[:64].clone()), fitted(x[:128].clone())
    with snugfit.watch("2MiB"):
        got = fitted(x)
    assert_close(got, (x @ x.T / 4).softmax(-1) @ x)


def test_a_branch_on_a_number_among_the_arguments():
    def model(x, start):
        return (x @ x.T / 4).softmax(-1) @ x if start == 77 else x * start

    fitted, x = snugfit.fit(model, "2MiB"), torch.randn(1001, 16)
    for start in range(20, 90):
        with snugfit.watch("2MiB"):
            fitted(x, start)


def test_a_tensor_that_is_largest_between_the_traced_sizes():
    def model(x):
        return x.sum() + torch.ones(x.shape[0] % 512, 4096).tanh().sum()

    fitted = snugfit.fit(model, "2MiB")
    for x in map(torch.ones, (514, 515, 1023)):
        with snugfit.watch("2MiB"):
            fitted(x)


def test_reading_sizes_costs_no_trace(asked):
    def model(x, past, start):
        assert x.shape[1] == 1 and past.shape[1] > 1
        keys = torch.cat([past, x], 1)
        batch, length, _ = keys.shape
        positions = torch.arange(length - 1, start + 1)
        return keys.view(batch, length * 2, -1)[:, : length // 2] * length**-0.5 + positions

    fitted, x = snugfit.fit(model, "1GiB"), torch.randn(2, 1, 8)
    for length in range(20, 200):
        past = torch.randn(2, length, 8)
        assert torch.equal(fitted(x, past, length), model(x, past, length))
    assert asked.captures <= 3
