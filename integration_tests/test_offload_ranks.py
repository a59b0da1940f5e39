"""Ranks that do different things get a result or an error, and never hang."""

import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import snugfit
from offload_models import net, offloaded, take_steps, tokens
from real_ranks import on_ranks
from snugfit import BudgetError, SnugfitError
from snugfit_fx_tracing import LazyInitContext


def sgd(weights):
    return torch.optim.SGD(weights, 0.1)


def uneven_work(rank, device):
    """Rank 0 evaluates alone, rank 1 once has no batch, and both have collectives of their own."""
    (model, optimizer), plain = offloaded(net(), sgd, device=device), net().to(device)
    for step in range(3):
        batches = [tokens(step + 5 * each, 2 + each, device=device) for each in range(1 + (step != 1))]
        if rank == 0:
            with torch.no_grad():
                assert_close(model(batches[0]), plain(batches[0]))
            if step != 1:
                dist.barrier()
        elif step != 1:
            with torch.no_grad():
                model(batches[1], skip=range(5))
            dist.barrier()
        if rank < len(batches):
            loss = model(batches[rank], skip=[rank])
            optimizer.zero_grad()
            loss.backward()
        else:
            optimizer.zero_grad()
        optimizer.step()
        plain.zero_grad()
        (sum(plain(batch, skip=[at]) for at, batch in enumerate(batches)) / 2).backward()
        sgd(plain.parameters()).step()
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    with pytest.raises(
        SnugfitError, match=r"out of step: rank 0 is at .*state_dict.*; rank 1 is at optimizer"
    ):
        optimizer.step() if rank else model.state_dict()


def overflow_on_one_rank(rank, device):
    model, optimizer = offloaded(net(), sgd, device=device, dtype=torch.float16, device_budget="1.4MB")
    (model(tokens(rank, device=device)) * (1e4 if rank else 1e-3)).backward()
    optimizer.step()
    assert optimizer.loss_scale == 2**15
    assert_close(model.state_dict(), net().state_dict(), rtol=0, atol=0)


def refusals(rank, device):
    with pytest.raises(SnugfitError, match=r"Ranks 0 and 1 have different models.*blocks\.1"):
        offloaded(net(layers=1 + rank), device=device)
    with pytest.raises(BudgetError):
        offloaded(torch.nn.Linear(64, 64), args=torch.ones(1 + 9999 * rank, 64, device=device))


def differing_writes(rank, device):
    (model, optimizer), plain = offloaded(net(), sgd, device=device), net().to(device)
    for each, value in ((model, 0.1 + rank), (plain, 0.1)):
        each.blocks[0].up.weight.data.fill_(value)
        each.blocks[1].up.weight.data.copy_(torch.tensor(value))
    model.head.weight.grad = torch.full((101, 48), 2.0 * rank, device=device)
    model.head.weight.grad.add_(rank)
    with pytest.raises(SnugfitError, match="same on all ranks"):
        dist.all_reduce(model.head.weight.grad)
    optimizer.step()
    plain.head.weight.data.sub_(0.1 * 1.5)
    assert_close(model(tokens(device=device)), plain(tokens(device=device)))
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(96, 96) for _ in range(8))

    def forward(self, x, step=1):
        for layer in self.layers[::step]:
            x = layer(x).tanh()
        return x


def two_models_in_one_pass(rank, device):
    """Rank 1 skips half of the second model, and then all of it."""

    def loss(first, second, rank, step):
        hidden = first(torch.full((1 + 5 * rank, 96), 0.5, device=device))
        return (hidden if rank and step else second(hidden, 1 + rank)).square().mean()

    pairs = [offloaded(Stack(), sgd, torch.ones(1, 96, device=device), device_budget="550KB") for _ in "ab"]
    plain = torch.nn.ModuleList([Stack(), Stack()]).to(device)
    for step in range(2):
        loss(pairs[0][0], pairs[1][0], rank, step).backward()
        dist.barrier()
        (sum(loss(*plain, each, step) for each in range(2)) / 2).backward()
        for optimizer in (pairs[0][1], pairs[1][1], sgd(plain.parameters())):
            optimizer.step()
            optimizer.zero_grad()
    assert_close(
        [model.state_dict() for model, _ in pairs], [each.state_dict() for each in plain], check_device=False
    )


def disagree(device):
    first = (uneven_work, overflow_on_one_rank)
    for scenario in (*first, differing_writes, two_models_in_one_pass, refusals):
        scenario(dist.get_rank(), device)
    return "done"


def test_two_ranks_that_disagree(device):
    assert on_ranks(2, disagree, device) == ["done"] * 2


def start_lazily(port):
    """With only the variables that torchrun sets, and a seed of each rank's own."""
    rank, world = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with LazyInitContext():
        model = net("tied", seed=rank, layers=24)
    size = sum(each.nbytes for each in model.parameters())
    with snugfit.watch(size):
        model, optimizer = offloaded(model, sgd, device_budget=size)
    assert dist.get_world_size() == world and model.head.weight is model.embed.weight
    state = model.state_dict()
    return state, take_steps(model, optimizer, 2), model.offload_plan.host_bytes / size


def test_a_lazy_model_has_the_same_weights_at_any_world_size():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with LazyInitContext() as context:
        plain = net("tied", layers=24)
    context.lazy_init_parameters(plain)
    found = on_ranks(3, start_lazily, port)
    for state, _, host_share in found:
        assert_close(state, plain.state_dict(), rtol=0, atol=0)
        assert host_share < 0.8  # Values and gradients are twice the size, over three ranks.
    assert found[2][1] == pytest.approx(take_steps(plain, sgd(plain.parameters()), 2))
