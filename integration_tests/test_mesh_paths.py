"""Ranks with batches of their own that take other paths through the model, and so serve each other."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import snugfit
from mesh_runs import smallest_budget
from real_ranks import on_ranks
from sharding_models import whole
from snugfit_autoparallel._comm.weights import SharedWeight


class Tasks(nn.Module):
    """Only some batches go through its later layers."""

    def __init__(self, depth, width):
        super().__init__()
        self.trunk = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(8, 8), nn.Tanh())))
        layers = (nn.Linear(width, width, bias=False) for _ in range(depth))
        self.rest = nn.Sequential(nn.Linear(8, width), *layers)

    def forward(self, x, goes_on):
        x = self.trunk(x)
        return (self.rest(x) if goes_on else x).sum()


def smallest_budget_and_peak(depth, width, rows, shape=(2,)):
    """The first batch is small and goes through all the layers. The second has `rows`, and does not."""
    mesh = init_device_mesh("cpu", shape)
    is_first = mesh.get_coordinate()[0] == 0

    def run(budget):
        model, batch = Tasks(depth, width), torch.ones(2 if is_first else rows, 8)
        options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": 0, "host_budget": 0}
        model = snugfit.fit(model, device_budget=budget, mesh=mesh, **options)
        with snugfit.watch() as usage:
            model(batch, goes_on=is_first).backward()
        return usage.peak_bytes + batch.nbytes + sum(each.to_local().nbytes for each in model.parameters())

    return (budget := smallest_budget(run)), run(budget)


@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=pytest.mark.slow)], ids=str)
def test_gradients_that_only_other_ranks_make_count_against_the_budget(shape):
    for budget, peak in on_ranks(2 ** len(shape), smallest_budget_and_peak, 24, 256, 12_000, shape):
        assert peak <= budget


def test_serving_a_large_weight_stays_within_the_room_kept_for_it():
    """In units of that weight: its shard, and 2.5 each for a rank's own collective and for another's."""
    for budget, peak in on_ranks(2, smallest_budget_and_peak, 1, 1023, 8):
        assert peak <= budget < 5.6 * 4 * 1024**2


class Heads(nn.Module):
    """Its weights are made in another order than they are read."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(5, 5, bias=False) for _ in range(2))
        self.trunk = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(6)))

    def forward(self, x, task):
        return self.heads[task](self.trunk(x)).sin().sum()


def reductions_with_a_head_each():
    torch.manual_seed(0)
    model, batch = copy.deepcopy(dense := Heads()), torch.randn(3, 5)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": True, "device": "cpu"}
    model = snugfit.fit(model, mesh=2, **options)
    with patch.object(SharedWeight, "reduce", autospec=True, side_effect=SharedWeight.reduce) as reduce:
        model(batch, dist.get_rank()).backward()
    ((dense(batch, 0) + dense(batch, 1)) / 2).backward()
    assert_close(
        [whole(each.grad) for each in model.parameters()], [each.grad for each in dense.parameters()]
    )
    return reduce.call_count


def test_ranks_that_parted_at_their_heads_go_back_through_the_trunk_together():
    assert on_ranks(2, reductions_with_a_head_each) == [8, 8]


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x) if self.uses_both else x).sum()


def gradients_after_a_change_of_path(users):
    """Three like steps, and then only the `users` read the first layer."""
    torch.manual_seed(0)
    model, batch = copy.deepcopy(dense := Skipping(nn.Linear(3, 3), nn.Linear(3, 3))), torch.ones(2, 3)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": True, "device": "cpu"}
    fitted = snugfit.fit(model, mesh=2, **options)
    for step in range(4):
        model.zero_grad()
        model.uses_both = step < 3 or dist.get_rank() in users
        fitted(batch).backward()
    for rank in range(2):
        dense.uses_both = rank in users
        (dense(batch) / 2).backward()
    found = [None if each.grad is None else whole(each.grad) for each in model.parameters()]
    assert_close(found, [each.grad for each in dense.parameters()])


@pytest.mark.parametrize("users", [(), (0,), (1,)], ids=str)
def test_a_weight_that_was_read_in_earlier_steps_gets_a_gradient_only_if_some_rank_reads_it(users):
    on_ranks(2, gradients_after_a_change_of_path, users)


def ask_for_chosen_gradients():
    torch.manual_seed(0)
    model, batch = copy.deepcopy(dense := Heads()), torch.randn(3, 5, requires_grad=True)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": True, "device": "cpu"}
    model, task = snugfit.fit(model, mesh=2, **options), dist.get_rank()
    assert_close(*(torch.autograd.grad(each(batch, task), batch) for each in (model, dense)))
    assert all(each.grad is None for each in model.parameters())
    with pytest.raises(
        snugfit.SnugfitError, match=r"Call backward\(\), and read \.grad|Its backward pass raised"
    ):
        model(batch, task).backward(inputs=list(model.trunk.parameters()))


def test_a_pass_for_chosen_tensors_gives_the_inputs_gradient_and_refuses_the_weights():
    on_ranks(2, ask_for_chosen_gradients)


class TwoOffsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (x * (self.first + self.second)).sum()


def gradients_of_two_offsets():
    model = TwoOffsets()
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": True, "device": "cpu"}
    fitted = snugfit.fit(model, mesh=dist.get_world_size(), **options)
    if dist.get_world_size() > 1:
        model.second.register_hook(lambda gradient: gradient * 5)
    for _ in range(3):
        fitted(torch.ones(4)).backward()
    return [whole(each.grad).tolist() for each in model.parameters()]


def test_weights_with_equal_gradients_accumulate_apart_and_through_their_hooks():
    assert on_ranks(1, gradients_of_two_offsets) == [[[3] * 4] * 2]
    assert on_ranks(2, gradients_of_two_offsets) == [[[3] * 4, [15] * 4]] * 2
