"""The choice of a layout, on the sizes of a large model and made-up rates."""

import itertools

import pytest
import torch

import snugfit
from offload_models import engine_of, measure_rates, net, offloaded, take_steps
from snugfit import BudgetError
from snugfit._hardware.rates import TransferRates
from snugfit._memory.curves import Curve, Point
from snugfit._memory.timeline import Memory
from snugfit_elixir_chunk._collectives import Group
from snugfit_elixir_chunk._layout import Kind, Place, WeightSpec
from snugfit_elixir_chunk._planning.budgets import Limit
from snugfit_elixir_chunk._planning.choice import Activations, OffloadProblem
from snugfit_elixir_chunk._planning.search import Setting, Table, packings
from snugfit_elixir_chunk._runtime.cache import Cache
from snugfit_elixir_chunk._runtime.schedule import UseOrder

GIB = 2**30
KIND = Kind(torch.bfloat16, True, ("master", "exp_avg", "exp_avg_sq"))
SHAPES = [(50257, 1600), *[(1600, 4800), (1600,), (1600, 6400), (6400, 1600)] * 24]
WEIGHTS = [WeightSpec(str(at), shape, KIND, 0) for at, shape in enumerate(SHAPES)]


def tables(world=1, cpu_update=6e10):
    rates = TransferRates(4e10, 4e10, 3e10, 2e12, cpu_update, 1e-4, float("inf") if world == 1 else 1e11)
    setting = Setting(world, rates, [[each.name] for each in WEIGHTS], int)
    return [Table(each, setting) for each in packings(WEIGHTS, world)]


def solve(tables, device, host=100, activations=1, fitted_seconds=None):
    limits = (
        Limit("device_budget", "auto", None, int(device * GIB)),
        Limit("host_budget", "auto", None, int(host * GIB)),
    )

    def fit(size):
        if fitted_seconds is None:
            raise BudgetError("", minimum_bytes=activations * GIB)
        return Activations(size, fitted_seconds, True)

    def curve(size):
        return Curve(Point(size >> halvings, fitted_seconds, None) for halvings in range(4) if fitted_seconds)

    return OffloadProblem(
        tables, *limits, 0, lambda: Activations(activations * GIB, 0.15), fit, curve
    ).solve()


@pytest.mark.parametrize("world", [1, 3])
def test_more_memory_is_never_slower_and_ends_on_the_device(world):
    found = tables(world)
    choices = [solve(found, device).choice for device in (2, 3, 5, 8, 20)]
    assert all(a.timeline.seconds >= b.timeline.seconds for a, b in itertools.pairwise(choices))
    assert choices[0].timeline.seconds > 1.1 * choices[-1].timeline.seconds
    assert choices[-1].timeline.peak_bytes(memory=Memory.HOST) == 0
    for choice in choices:
        chunks = choice.layout.packing.chunks
        assert sorted(name for chunk in chunks for name in chunk.offsets) == sorted(w.name for w in WEIGHTS)
        assert all(chunk.size % world == 0 for chunk in chunks)


def test_the_cpus_share_of_the_update_follows_its_speed():
    def share(rate):
        away = [at for at in solve(tables(cpu_update=rate), 3).choice.layout.places if at.state is Place.HOST]
        return sum(each.is_updated_by_cpu for each in away) / len(away)

    assert share(1e8) == 0 and 0.3 < share(4e10) < 0.7 and share(1e13) > 0.9


@pytest.mark.parametrize(("seconds", "is_chunked"), [(0.155, True), (0.6, False)])
def test_activations_give_way_to_state_only_where_that_is_faster(seconds, is_chunked):
    division = solve(tables(), 10, activations=9, fitted_seconds=seconds)
    assert division.activations.is_chunked is is_chunked


def test_rates_are_measured_in_an_eighth_of_the_budget(device):
    where = torch.empty(0, device=device).device
    with snugfit.watch(2**23 // 8 + 2**19, device=device):  # And the temporaries of an update.
        found = measure_rates(where, Group(None), 2**23)
    speeds = (found.up, found.down, found.both_ways, found.device_update, found.cpu_update)
    assert all(1e6 < each < 1e14 for each in speeds) and 0 < found.latency_seconds < 1


def fewest_loads(order, capacity):
    """By trying every eviction."""
    costs = {frozenset(): 0}
    for number in order:
        after = {}
        for held, cost in costs.items():
            options = [held] if number in held or len(held) < capacity else [held - {each} for each in held]
            for kept in options:
                after[kept | {number}] = min(after.get(kept | {number}, 1e9), cost + (number not in held))
        costs = after
    return min(costs.values())


@pytest.mark.parametrize("seed", range(5))
def test_evicting_by_next_use_is_optimal_once_a_pass_is_known(seed):
    draws = torch.randint(7, (60,), generator=torch.Generator().manual_seed(seed))
    order, schedule = draws.unique_consecutive().tolist(), UseOrder({"pass": [0, 1, 2]})
    for _ in range(2):
        schedule.start("pass")
        held, loads = set(), 0
        for number in order:
            schedule.note(number)
            if number not in held and len(held) == 3:
                held.remove(max(held, key=schedule.needed_at))
            loads += number not in held
            held.add(number)
    assert loads == fewest_loads(order, 3)


def test_the_look_ahead_sees_past_a_chunk_that_stays_and_past_repeats():
    schedule = UseOrder({"pass": [2, 0, 2, 0, 4, 0, 2, 0, 4, 0, 6, 0, 8]})
    schedule.follow([2, 4, 6, 8])
    schedule.note(2)
    assert schedule.upcoming() == (2, 4, 6, 8)
    for number in (0, 2, 0, 4, 0, 2):
        schedule.note(number)
    assert schedule.upcoming() == (4, 6, 8)


def test_chunks_are_fetched_before_they_are_needed(monkeypatch):
    model, optimizer = offloaded(net(layers=14), device_budget="900KB")
    take_steps(model, optimizer, 2)
    misses, bring, cache = [], Cache.bring, engine_of(model).cache

    def noting(self, chunk):
        misses.append(not chunk.is_replica and not chunk.rcache_fused)
        return bring(self, chunk)

    monkeypatch.setattr(Cache, "bring", noting)
    engine_of(model).lanes.finish(*(fence for each in engine_of(model).bundles for fence in each.fences))
    before = cache.evictions
    take_steps(model, optimizer, 1)
    assert cache.evictions - before > 10 and sum(misses) <= 2
