"""What `snugfit.fit` can trace on one device, a mesh can run."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import snugfit
from real_ranks import on_ranks
from sharding_models import whole


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def drop_path(net, x):
    """Any mask gives the same result, but only if all ranks and both uses have the same."""
    kept = x.new_empty(len(x), 1).bernoulli_(0.5)
    return net.first(x) * kept + net.first(x) * (1 - kept)


def experts(net, x):
    chosen, result = x[:, 0] > 0, torch.zeros_like(x)
    for layer, rows in ((net.first, chosen), (net.second, ~chosen)):
        (places,) = torch.where(rows)
        result.index_add_(0, places, layer(x[places]))
    return result


def forces(net, x):
    energy = net.second(net.first(x := x.detach().requires_grad_()).tanh()).square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0]


def branch(net, x):
    return net.first(x) if float(net.second(x).detach().sum()) > 0 else net.first(-x)


WAYS = {
    "a Function": lambda net, x: net.second(Reversed.apply(net.first(x))),
    "DropPath": drop_path,
    "experts": experts,
    "an inner derivative": forces,
    "a branch": branch,
    "no rule": lambda net, x: net.second(torch.linalg.matrix_exp(net.first(x)[:6] / 9)),
}


class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.second, self.way = nn.Linear(6, 6), nn.Linear(6, 6), WAYS[way]

    def forward(self, x):
        return self.way(self, x)


def compare(way, data_parallel):
    """On rank 1, no row goes to the second expert."""
    torch.manual_seed(0)
    model, batches = Net(way).double(), [torch.randn(7 + at, 6).double() for at in range(2)]
    batches[1][:, 0].abs_()
    dense, batches = copy.deepcopy(model), batches if data_parallel else batches[:1] * 2
    optimizer = torch.optim.SGD(model.parameters())
    model = snugfit.fit(model, optimizer=optimizer, mesh=2, device="cpu", data_parallel=data_parallel)
    torch.manual_seed(dist.get_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in range(3):
            (result := model(batches[dist.get_rank()])).sin().sum().backward()
            assert_close(result, dense(batches[dist.get_rank()]))
            (sum(dense(each).sin().sum() for each in batches) / 2).backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert_close(None if ours.grad is None else whole(ours.grad), theirs.grad)
    return sum("each rank runs all of this call" in str(each.message) for each in caught)


def compare_all(data_parallel):
    return {way: compare(way, data_parallel) for way in WAYS}


@pytest.mark.parametrize("data_parallel", [True, False])
def test_results_and_gradients_match_one_device(data_parallel):
    unsplit = [] if data_parallel else ["experts", "a branch"]
    assert on_ranks(2, compare_all, data_parallel)[0] == {way: int(way in unsplit) for way in WAYS}
