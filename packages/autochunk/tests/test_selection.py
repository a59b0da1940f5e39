"""The dynamic program finds the optimum that trying every combination of loops finds."""

import math

import pytest
import torch
from torch import fx

import snugfit
from snugfit.plugin import hookimpl
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._rewrite import prepared
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue, Hop


def _paths(selector, cut):
    """Every way to cover the steps before `cut`."""
    if not cut:
        yield []
        return
    edges = [Hop(0, cut - 1, cut)]
    if options := selector._search(0, cut):
        edges += [Hop(0, cut - int(n), cut, options, at) for at, n in enumerate(options.lengths)]
    for edge in edges:
        yield from ([*path, edge] for path in _paths(selector, edge.start))


def _seconds(selector, path):
    steps = selector.schedules[0].steps
    return sum(e.options.seconds[e.choice] if e.options else steps[e.start].facts.cost.seconds for e in path)


@pytest.fixture
def selector(plugin):
    found = []

    class Spy:
        @hookimpl
        def snugfit_fit_graph(self, graph: fx.Graph, device):
            found.append(Planner(Catalogue(Program(*prepared(graph, device, False)))).selector)

    plugin(Spy())
    inputs = [torch.randn(shape) for shape in ((12, 4), (4, 60), (60, 18))]
    snugfit.fit(lambda x, a, b: ((x @ a).softmax(-1) @ b).sum(0), "min").plan(*inputs)
    (selector,) = found
    assert len(selector.schedules) == 1
    return selector


def test_the_selection_is_the_best_of_all_paths(selector):
    paths = _paths(selector, len(selector.schedules[0].steps))
    every = [(max(map(selector.peak_of, path)), _seconds(selector, path)) for path in paths]
    peaks = sorted({peak for peak, _ in every})
    assert len(every) > 1000 and selector.smallest() == peaks[0]
    assert selector.fastest(peaks[0] - 1) is None
    for budget in peaks:
        path = selector.fastest(budget)
        assert max(map(selector.peak_of, path)) <= budget
        assert math.isclose(
            _seconds(selector, path), min(seconds for peak, seconds in every if peak <= budget)
        )
