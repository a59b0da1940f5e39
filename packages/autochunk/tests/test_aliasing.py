"""A rewrite may change a tensor's strides. Nothing that depends on them may change with it."""

import pytest
import torch
import torch.nn.functional as F

from .checks import check

PRODUCERS = {
    "attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "after attention": lambda x: ((x @ x.mT).softmax(-1) @ x).sin(),
    "einsum": lambda x: torch.einsum("bhik,bhkj->bhji", x @ x.mT, x).mT,
    "group norm": lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
    "slice": lambda x: torch.cat([x, x, x], 2).sin()[:, :, 3:16],
}


def _written_through_a_reshape(y):
    y.reshape(-1)[::3] = 0.5
    return y


def _written_through_a_transposed_reshape(y):
    y.transpose(1, 2).flatten(2).mul_(2)
    return y


def _written_after_a_reshape(y):
    flat, merged = y.flatten(0, 1), y.transpose(1, 2).flatten(2)
    y[0] += 1
    return flat.cos(), merged.cos()


OBSERVERS = {
    "written through a reshape": _written_through_a_reshape,
    "written through a transposed reshape": _written_through_a_transposed_reshape,
    "written after a reshape": _written_after_a_reshape,
    "outputs that share memory": lambda y: (y, y[1], y.reshape(-1)),
    "outputs that may not": lambda y: (y, y.transpose(1, 2).flatten(2)),
    "complex view": lambda y: torch.view_as_complex(y.contiguous().unflatten(-1, (-1, 2))).abs(),
    "random draws": lambda y: F.dropout(y, 0.5),
}


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_strides_that_can_be_observed_are_kept(producer, observer, device):
    def function(x):
        return OBSERVERS[observer](PRODUCERS[producer](x))

    torch.manual_seed(0)
    check(function, [torch.randn(2, 3, 13, 4, dtype=torch.float64, device=device)], 1 << 32, fuse=True)
