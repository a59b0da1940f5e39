"""A plan's decisions are plain data, and its curve foretells its plans."""

import itertools
import json

import pytest
import torch
from torch import nn

import snugfit
from snugfit._plan.hooks import fit_graph, graph_curve
from snugfit._plan.traces import Trace
from snugfit.plugin import Call, hookimpl
from snugfit_autochunk._emit.graph import emit
from snugfit_autochunk._plan import building
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue


def stack(depth=4):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(each for _ in range(depth) for each in (nn.Linear(32, 257), nn.GELU(), nn.Linear(257, 32)))
    )
    return lambda x: model(x).square().mean(), torch.randn(1009, 32)


def distances(x):
    return (x[:, None] - x).abs().sum(-1).amax()


@pytest.mark.parametrize("case", ["inference", "training", "nested"])
def test_decisions_from_json_give_the_same_code_with_no_search(case, monkeypatch):
    built, build = [], building._build
    monkeypatch.setattr(building, "_build", lambda *args: built.append(build(*args)) or built[-1])
    function, x = (distances, torch.randn(61, 2003)) if case == "nested" else stack()
    with torch.set_grad_enabled(case == "training"):
        plan = snugfit.fit(function, "min").plan(x)
    assert ("        for start" in plan.code) == (case == "nested") and "for start" in plan.code
    decisions, program = built[-1].decisions, built[-1].catalogue.program
    monkeypatch.setattr("snugfit_autochunk._search.select.Selector.__init__", None)
    stored = type(decisions).from_lists(json.loads(json.dumps(decisions)))
    graphs = (emit(Catalogue(Program(program.graph, program.facts)), each) for each in (decisions, stored))
    first, second = (building.module_of(graph).code for graph in graphs)
    assert first == second and first.count("for start") == plan.code.count("for start")


@pytest.mark.parametrize("trains", [False, True])
def test_the_curve_foretells_what_fitting_gives(trains):
    function, x = stack()
    with torch.set_grad_enabled(trains):
        trace = Trace(Call(function, [x], {}))
    points = list(graph_curve(trace.graph, trace.facts, trace.peak_bytes // 2, True))
    assert len(points) > 3 and points[0].nbytes <= trace.peak_bytes // 2
    assert all(a.nbytes > b.nbytes and a.seconds <= b.seconds for a, b in itertools.pairwise(points))
    for point in points[:-1:2]:
        fitted = fit_graph(trace.graph, trace.facts, point.nbytes, True)
        assert fitted.peak_bytes <= point.nbytes and fitted.seconds == pytest.approx(point.seconds, rel=0.15)


def test_a_planner_from_before_the_argument_is_still_told_to_save_nothing(plugin):
    told = []

    class Older:
        @hookimpl
        def snugfit_fit_graph(self, graph):
            told.append(graph.output_node().meta.get("saves_nothing"))

    plugin(Older())
    function, x = stack(1)
    trace = Trace(Call(function, [x], {}))
    for saves_nothing in (True, False):
        fit_graph(trace.graph, trace.facts, trace.peak_bytes, True, saves_nothing=saves_nothing)
    assert told == [True, None]
