"""A fitted model inside `DistributedDataParallel`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from real_ranks import on_ranks
from training_checks import assert_same_gradients
from training_net import WIDTH, Net, batch, gradients, tight

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


def train_in_parallel():
    rank = torch.distributed.get_rank()
    model = Net(lambda: nn.BatchNorm1d(WIDTH))
    twin = copy.deepcopy(model)
    torch.manual_seed(rank)
    fitted = snugfit.fit(model, tight(model, batch()))
    for module in (fitted, twin):
        parallel = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.01)
        optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
        torch.manual_seed(rank)
        for _ in range(2):
            optimizer.zero_grad()
            with parallel.no_sync():
                parallel(batch()).backward()
            loss = parallel(batch())
            assert (type(loss.grad_fn).__name__ == "MeanBackward0") == (module is twin)
            loss.backward()
            optimizer.step()
    assert_same_gradients(gradients(model), gradients(twin))
    assert_close(model.state_dict(), twin.state_dict())
    return model.state_dict()


def test_ddp_around_a_fitted_model():
    first, second = on_ranks(2, train_in_parallel)
    assert all(torch.equal(first[name], second[name]) for name in first if name.endswith("weight"))


def train_through_a_fitted_call(kind):
    def weights_after(fit):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))
        parallel, optimizer = (
            nn.parallel.DistributedDataParallel(model),
            torch.optim.SGD(model.parameters(), 0.1),
        )
        calls = {
            "the wrapper": parallel,
            "a function": lambda x: parallel(x),
            "after a gap": lambda x: parallel(x * float(x.numpy().std())),
        }
        call = fit(calls[kind])
        torch.manual_seed(torch.distributed.get_rank())
        for _ in range(5):
            call(torch.randn(500, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    with pytest.warns(
        UserWarning, match="NumPy|values" if kind == "after a gap" else "DistributedDataParallel"
    ):
        found = weights_after(lambda call: snugfit.fit(call, "1MiB"))
    assert_close(found, weights_after(lambda call: call))


def train_through_each():
    for kind in ("the wrapper", "a function", "after a gap"):
        train_through_a_fitted_call(kind)


def test_ddp_inside_a_fitted_call_averages_the_gradients_at_every_step():
    on_ranks(2, train_through_each)
