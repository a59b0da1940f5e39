"""Random programs match eager and hold their budgets."""

import math
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import fx

import snugfit
from snugfit.plugin import FittedGraph, hookimpl
from snugfit_autochunk import AutoChunkCodeGen
from snugfit_autochunk._emit.graph import emit
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._rewrite import prepared
from snugfit_autochunk._search import options
from snugfit_autochunk._search import program as search
from snugfit_autochunk._search.parking import Parking
from snugfit_autochunk._search.select import Catalogue, Hop
from snugfit_meta_prop._analysis.propagate import analyse

from . import checks
from .programs import Program
from .unusual_programs import UnusualGrower

SEEDS_PER_TEST = 15


@pytest.fixture(autouse=True)
def nest_small_loops(monkeypatch):
    """These programs are far smaller than those for which a nested loop pays."""
    monkeypatch.setattr(options, "_NESTING_BYTES", 1 << 10)


@contextmanager
def program_for(seed, device, kind):
    program = Program(seed, device, kind)
    try:
        yield program
    except Exception as error:
        error.add_note(f"seed {seed}\n{program}")
        raise


def check_budgets(seed, device, kind=None):
    """At "min", and at two random budgets. Returns whether "min" has loops."""
    draw, check = random.Random(seed), partial(checks.check, is_unusual=kind is not None)
    with program_for(seed, device, kind) as program:
        least = check(program.function, program.inputs)
        if "end at that gap" in repr(least.plan):  # There is no minimum for the whole call.
            return False
        low, high = least.plan.peak_bytes, least.plan.eager_peak_bytes
        budgets = (draw.uniform(0.7, 1.3) * low, low * (high / max(low, 1)) ** draw.random())
        peaks = []
        for budget in sorted(int(each) + 1 for each in budgets):
            try:
                plan = check(program.function, program.inputs, budget).plan
                peaks += [plan.peak_bytes] * plan.verified
            except snugfit.BudgetError as refusal:
                minimum = refusal.minimum_bytes
                assert budget < minimum <= low
                check(program.function, program.inputs, minimum)
        assert peaks == sorted(peaks), "a tighter budget uses more memory"
    return bool(least.loops)


@pytest.mark.parametrize("group", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in (1, 2, 3))])
def test_programs_match_eager_within_budget(group, device):
    seeds = range(group * SEEDS_PER_TEST, (group + 1) * SEEDS_PER_TEST)
    # On CUDA, the workspace that is set aside for a convolution is larger than all of a program's tensors.
    share = 0.6 if device == "cpu" else 0.25
    assert sum(check_budgets(seed, device) for seed in seeds) >= share * SEEDS_PER_TEST


class ArbitraryLoops:
    """Fits a graph with loops drawn at random from all that the search finds, however slow or useless."""

    def __init__(self):
        self.random, self.parked, self.streamed = random.Random(0), 0, 0

    @hookimpl
    def snugfit_fit_graph(self, graph, device):
        program = search.Program(*prepared(graph, device, self.random.random() < 0.5))
        planner = Planner(Catalogue(program), host_bytes=1 << 60)
        result = emit(planner.catalogue, planner.decide(self.path(planner), 0))
        facts = analyse(result, device)
        result.set_codegen(AutoChunkCodeGen())
        return FittedGraph(fx.GraphModule(torch.nn.Module(), result), facts.peak_bytes, facts.seconds)

    def path(self, planner):
        order = self.random.randrange(len(planner.selector.schedules))
        path, cut = [], len(planner.selector.schedules[order].steps)
        while cut:
            path.insert(0, self._edge(planner, order, cut))
            cut = path[0].start
        parking = Parking(planner.selector.schedules[order], 1 << 60)
        return [self._with_parked(parking, edge) for edge in path]

    def _with_parked(self, parking, edge):
        """Some of the idle values wait on the host. It draws apart, so each seed keeps its loops."""
        idle = parking.parked(edge.end, edge.end - edge.start, math.inf)
        parked = tuple(value for value in idle if random.Random(value * 31 + edge.end).random() < 0.7)
        self.parked += len(parked)
        return replace(edge, parked=parked)

    def _edge(self, planner, order, cut):
        found = planner.selector._search(order, cut)
        if found is not None and self.random.random() < 0.9:
            trips = [
                planner.selector.region(Hop(order, cut - 1, cut, found, at)).extent
                for at in range(len(found.uses))
            ]
            weights = found.lengths**2 * (1 + 3 * found.nested) * (trips / found.chunks < 50)
            weights = weights * [1 + 5 * (use.outer > 1) for use in found.uses]
            weights = weights * (1 + 5 * found.streams)
            (choice,) = self.random.choices(range(len(weights)), weights + 1e-9)
            edge = Hop(order, cut - int(found.lengths[choice]), cut, found, choice)
            if planner._holds(edge, 1 << 60):
                self.streamed += edge.streams
                return edge
        return Hop(order, cut - 1, cut)


def check_arbitrary_loops(seed, device, provider, kind=None):
    provider.random.seed(seed)
    check = partial(checks.check, is_unusual=kind is not None)
    with program_for(seed, device, kind) as program:
        return [check(program.function, program.inputs, 1 << 40, fuse=True).loops for _ in range(3)]


@pytest.mark.parametrize("group", [6, *(pytest.param(each, marks=pytest.mark.slow) for each in (4, 5, 7))])
def test_any_loop_that_the_search_finds_is_right(group, device, plugin, cheap_transfers):
    plugin(provider := ArbitraryLoops())
    seeds = range(group * SEEDS_PER_TEST, (group + 1) * SEEDS_PER_TEST)
    plans = [loops for seed in seeds for loops in check_arbitrary_loops(seed, device, provider)]
    assert sum(map(bool, plans)) >= 0.8 * len(plans)
    assert any(2 in loops for loops in plans), "no loop was nested"
    assert provider.parked, "nothing waited on the host"
    assert provider.streamed, "no loop streamed its values"


@pytest.mark.parametrize("group", range(20))
@pytest.mark.slow
def test_unusual_programs(group, device, plugin):
    """Complex numbers, FFTs, empty tensors, strided and aliased inputs, and the rarer reductions."""
    seeds = range(group * SEEDS_PER_TEST, (group + 1) * SEEDS_PER_TEST)
    assert sum(check_budgets(seed, device, UnusualGrower) for seed in seeds)
    plugin(provider := ArbitraryLoops())
    assert sum(any(check_arbitrary_loops(seed, device, provider, UnusualGrower)) for seed in seeds[::3])
