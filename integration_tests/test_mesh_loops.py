"""Split calls in loops: that accumulate gradients, share a backward pass, or take their own results."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from mesh_runs import smallest_budget
from real_ranks import on_ranks
from sharding_models import whole


def pair_of_models(budget):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))
    optimizer = torch.optim.SGD((model := copy.deepcopy(dense)).parameters())
    options = {"optimizer": optimizer, "mesh": 2, "device": "cpu", "host_budget": 0}
    return snugfit.fit(model, device_budget=budget, **options), dense


def step(models, passes):
    """Each of `passes` has the rows of the calls that share a backward pass. Gives the plans made so far."""
    batches = [[torch.randn(rows, 16) for rows in calls] for calls in passes]
    for model in models:
        model.zero_grad()
        for calls in batches:
            sum(model(each).square().mean() for each in calls).backward()
    assert_close(*([whole(each.grad) for each in model.parameters()] for model in models))
    return snugfit.report(models[0]).plans


def plans_of_loops(loops):
    pairs = (pair_of_models(4 << 20) for _ in loops)
    return [[step(models, each) for each in loop] for models, loop in zip(pairs, loops, strict=True)]


def test_a_loop_is_not_planned_again_as_its_gradients_and_waiting_calls_come_and_go():
    """Two calls that share a backward pass are planned once more, when that pass has shown that they do."""
    loops = [[[1000]] * 3] * 3, [[[1000, 1000]]] * 3
    assert on_ranks(2, plans_of_loops, loops) == [[[2, 2, 2], [2, 4, 4]]] * 2


def test_one_range_of_sizes_serves_the_first_micro_batch_and_the_later_ones():
    loop = [[1000], [1100]], [[1040], [960]], [[1080], [1020]]
    assert on_ranks(2, plans_of_loops, [loop]) == [[[2, 2, 2]]] * 2


def large_call_after_accumulating():
    budget = smallest_budget(lambda each: step(pair_of_models(each), [[20_000]]))
    step(models := pair_of_models(budget), [[8], [8]])
    models[0].zero_grad()
    with snugfit.watch() as usage:
        models[0](torch.randn(20_000, 16)).sum().backward()
    assert usage.peak_bytes <= budget


def test_a_call_that_fits_only_without_gradients_still_runs_after_a_loop_has_accumulated_them():
    on_ranks(2, large_call_after_accumulating)


def sample(shape):
    """With uneven shards the ranks choose other loops, which round otherwise."""
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(7, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 7)).double()
    optimizer = torch.optim.SGD((model := copy.deepcopy(dense)).parameters())
    models = snugfit.fit(model, device_budget="4MiB", optimizer=optimizer, mesh=shape, device="cpu"), dense
    results = [torch.randn(9, 7).double()] * 2
    for _ in range(3):
        results = [x - each(x) / 2 for each, x in zip(models, results, strict=True)]
    sum(each.sin().sum() for each in results).backward()
    assert_close(*results)
    assert_close(*([whole(each.grad) for each in model.parameters()] for model in models))
    return results[0].tolist()


@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=pytest.mark.slow)], ids=str)
def test_all_ranks_get_the_same_bits_so_that_a_result_can_go_back_in(shape):
    first, *others = on_ranks(2 ** len(shape), sample, shape)
    assert all(each == first for each in others)


def peak_while_accumulating(data_parallel, budget):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_parallel": data_parallel}
    model = snugfit.fit(model, device_budget=budget, mesh=2, device="cpu", **options)
    with snugfit.watch() as usage:
        for _ in range(2):
            model(torch.ones(4, 256)).sum().backward()
    return usage.peak_bytes + sum(each.to_local().nbytes for each in model.parameters())


@pytest.mark.parametrize("data_parallel", [False, True])
def test_each_new_gradient_is_added_before_the_next_is_made(data_parallel):
    """A rank's weights take 2 MiB, and so do their gradients."""
    assert max(on_ranks(2, peak_while_accumulating, data_parallel, budget := 5800 << 10)) <= budget


class Deep(nn.Sequential):
    def __init__(self):
        layers = (each for _ in range(12) for each in (nn.Linear(192, 192, bias=False), nn.Tanh()))
        super().__init__(nn.Linear(8, 192), *layers)

    def forward(self, x):
        return super().forward(x).sum()


def deep_model(data_parallel, device_budget, *budget):
    options = {"optimizer": torch.optim.SGD((model := Deep()).parameters()), "data_parallel": data_parallel}
    return snugfit.fit(model, *budget, device_budget=device_budget, mesh=2, device="cpu", **options)


def peak_of(model, passes):
    with snugfit.watch() as usage:
        passes(model, torch.ones(300, 8))
    model.zero_grad()
    return usage.peak_bytes + sum(each.to_local().nbytes for each in model.parameters())


def back_twice(model, batch):
    (loss := model(batch)).backward(retain_graph=True)
    loss.backward()


def forward_twice(model, batch):
    (model(batch) + model(batch)).backward()


def go_back_twice(data_parallel):
    model = deep_model(data_parallel, budget := 4 << 20)
    with pytest.warns(UserWarning, match="an earlier one has left gradients"):
        peak_of(model, back_twice)
    assert peak_of(model, back_twice) <= budget


def call_twice(data_parallel):
    with pytest.raises(snugfit.BudgetError, match="Also give fit a budget for each call"):
        peak_of(deep_model(data_parallel, budget := 5 << 20), forward_twice)
    assert peak_of(deep_model(data_parallel, budget, "1900KiB"), forward_twice) <= budget
    with pytest.raises(snugfit.BudgetError, match=r"in (a budget of )?1 KiB"):
        peak_of(deep_model(data_parallel, budget, "1KiB"), forward_twice)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_after_a_second_backward_pass_calls_leave_room_for_the_first_ones_gradients(data_parallel):
    on_ranks(2, go_back_twice, data_parallel)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_a_budget_for_each_call_lets_two_share_a_backward_pass(data_parallel):
    on_ranks(2, call_twice, data_parallel)
