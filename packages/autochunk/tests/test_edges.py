"""A linear layer on a graph's edges runs on its nodes instead."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import snugfit
from snugfit_autochunk._rewrite import edges

from .checks import minimum_of

NODES, EDGES = 13, 101


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(edges, "_LEAST_WORK", 0)


def written_between(x, own, w, b, i, j):
    first = (x := x.clone())[i]
    x.mul_(2)
    return F.linear(torch.cat([first, x[j]], 1), w[:, :14], b)


def message_passing(x, own, w, b, i, j):
    hidden = F.silu(F.linear(torch.cat([x[i], x[j]], 1), w[:, :14], b))
    return x.index_add(0, j, F.linear(hidden, w[:, :7].T, b[:7]))


# Each with the number of layers that are left on the edges.
CASES = {
    "one end": (lambda x, own, w, b, i, j: F.linear(x.index_select(0, i), w[:, :7]), 0),
    "negative indices": (lambda x, own, w, b, i, j: F.linear(x[i - NODES], w[:, :7], b), 0),
    "with features of the edges": (
        lambda x, own, w, b, i, j: F.linear(torch.cat([own, x[i], x[j]], -1), w, b),
        1,
    ),
    "a scattered sum": (lambda x, own, w, b, i, j: x.index_add(0, j, F.linear(own, w[:7, :3], b[:7])), 0),
    "a scaled sum": (lambda x, own, w, b, i, j: x.index_add(0, j, F.linear(own, w[:7, :3]), alpha=2), 1),
    "message passing": (message_passing, 0),
    "a write between the gathers": (written_between, 0),
}


UNCHANGED = {"a scaled sum"}


class Layers(TorchFunctionMode):
    def __init__(self):
        self.rows = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.rows += [len(args[0])] if func is torch.ops.aten.linear.default else []
        return func(*args, **kwargs or {})


def operands(device, dtype=torch.float64):
    shapes = (NODES, 7), (EDGES, 3), (9, 17), (9,)
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes], torch.randint(
        1, NODES, (2, EDGES), device=device
    )


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_eagers(name, device):
    (function, left), (tensors, indices) = CASES[name], operands(device)
    fitted = snugfit.fit(function, "1GiB", fuse=True)
    exec(fitted.plan(*tensors, *indices).code, names := {"torch": torch, "aten": torch.ops.aten})
    with Layers() as layers:
        names["forward"](None, *tensors, *indices)
    assert layers.rows.count(EDGES) == left and (NODES in layers.rows) == (name not in UNCHANGED)
    for each in tensors:
        each.requires_grad_()
    found, expected = (each(*tensors, *indices) for each in (fitted, function))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), tensors, allow_unused=True) for x in (found, expected)))


def test_nan_in_a_node_with_no_edges_reaches_no_gradient(device):
    (function, _), ((x, own, w, b), indices) = CASES["one end"], operands(device)
    x[0], w.requires_grad = torch.nan, True
    found, expected = (
        f(x, own, w, b, *indices).sum() for f in (snugfit.fit(function, "1GiB", fuse=True), function)
    )
    assert_close(*(torch.autograd.grad(each, w) for each in (found, expected)))


def test_half_precision_stays_on_the_edges(device):
    tensors, indices = operands(device, torch.bfloat16)
    assert "masked_fill" not in snugfit.fit(message_passing, "1GiB", fuse=True).plan(*tensors, *indices).code


def test_the_smallest_budget_is_not_raised(device, monkeypatch):
    tensors, indices = operands(device)
    least = minimum_of(message_passing, [*tensors, *indices])
    snugfit.fit(message_passing, least)(*tensors, *indices)
    monkeypatch.setattr(edges, "_LEAST_WORK", 1 << 60)
    assert least == minimum_of(message_passing, [*tensors, *indices])
