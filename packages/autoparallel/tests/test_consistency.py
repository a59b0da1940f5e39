"""Routes are the cheapest, and their memory is what a trace of them needs."""

import itertools
import math

import pytest
import torch

import snugfit
from snugfit._call.call import example_call
from snugfit._graph.nodes import NodeInfo
from snugfit._plan.traces import Trace
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.routes import follow, redistribute
from snugfit_autoparallel._mesh import Mesh, collective_seconds
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, ShardingSpec, Split
from snugfit_autoparallel._strategies.consistency import ShapeConsistencyManager

parse = ShardingSpec.parse


def specs(ndim, axes):
    choices = [REPLICATED, PARTIAL, *map(Split, range(ndim))]
    return [ShardingSpec(each) for each in itertools.product(choices, repeat=axes)]


def is_reachable(source, target):
    pairs = zip(source.placements, target.placements, strict=True)
    return all(old is PARTIAL or new is not PARTIAL for old, new in pairs)


def one_step_seconds(mesh, shape, source, target):
    changed = [axis for axis, each in enumerate(source.placements) if each != target.placements[axis]]
    if len(changed) != 1 or not is_reachable(source, target):
        return math.inf if changed else 0
    (axis,) = changed
    old, new, n = source.placements[axis], target.placements[axis], mesh.shape[axis]
    if any(isinstance(each, Split) and each in source.placements[axis + 1 :] for each in (old, new)):
        return math.inf
    if old is REPLICATED:
        return 0
    whole = list(source.local_shape(shape, mesh.shape))
    if isinstance(old, Split):
        whole[old.dim] *= n
        kind = "all_gather" if new is REPLICATED else "all_to_all"
    else:
        kind = "all_reduce" if new is REPLICATED else "reduce_scatter"
    if isinstance(new, Split):
        whole[new.dim] = math.ceil(whole[new.dim] / n) * n
    return collective_seconds(mesh, kind, axis, math.prod(whole) * 4)


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [
        (Mesh((3,)), (7, 5)),
        (Mesh((4, 8)), (4099, 1021, 3)),
        (Mesh((2, 3), 0, (1e9, 5e9)), (7, 2)),
        (Mesh((2, 2, 2), (1e-5, 0, 1e-6), 1e9), (1001,)),
    ],
)
def test_routes_cost_what_an_exhaustive_search_finds(mesh, shape):
    nodes, manager = specs(len(shape), len(mesh.shape)), ShapeConsistencyManager(mesh)
    best = [[one_step_seconds(mesh, shape, source, target) for target in nodes] for source in nodes]
    for via, i, j in itertools.product(range(len(nodes)), repeat=3):
        best[i][j] = min(best[i][j], best[i][via] + best[via][j])
    for (i, source), (j, target) in itertools.product(enumerate(nodes), repeat=2):
        if is_reachable(source, target):
            route = manager.route(shape, 4, source, target)
            assert route.seconds == pytest.approx(best[i][j])
            befores, afters = [s.before for s in route.steps], [s.after for s in route.steps]
            assert [*befores, target] == [source, *afters]
        else:
            with pytest.raises(ValueError, match="partial sum"):
                manager.route(shape, 4, source, target)


def test_routes_do_not_depend_on_earlier_questions():
    pairs = [pair for pair in itertools.product(specs(3, 2), repeat=2) if is_reachable(*pair)]
    found = []
    for order in (pairs, pairs[::-1]):
        manager = ShapeConsistencyManager(Mesh((2, 2)))
        found.append({pair: manager.route((8, 8, 8), 4, *pair) for pair in order})
    assert found[0] == found[1]


def test_of_equal_routes_the_shorter_wins():
    route = ShapeConsistencyManager(Mesh((3,))).route((9, 6), 4, parse("P"), parse("R"))
    assert [(step.kind, step.nbytes) for step in route.steps] == [("all_reduce", 216)]


def test_an_axis_of_one_costs_nothing():
    manager = ShapeConsistencyManager(Mesh((2, 1)))
    assert manager.route((8, 8), 4, parse("S0,P"), parse("S0,S1")).steps == ()
    (step,) = manager.route((8, 8), 4, parse("S0,S0"), parse("R,S0")).steps
    assert (step.kind, step.axis) == ("all_gather", 0)


@pytest.mark.parametrize("target", ["S2", "R,R"])
def test_a_spec_must_suit_the_tensor_and_the_mesh(target):
    with pytest.raises(ValueError, match="does not suit"):
        ShapeConsistencyManager(Mesh((2,))).route((8, 8), 4, parse("R"), parse(target))


@pytest.mark.parametrize(
    ("source", "target", "gradient"),
    [("S0,P", "S1,S0", "S1,S0"), ("R,R", "S0,S1", "S0,S1"), ("R,S1", "R,S1", "P,S1")],
)
def test_a_redistribution_is_traced_without_a_group(source, target, gradient):
    manager, shape = ShapeConsistencyManager(Mesh((2, 2))), (51, 71)
    forward = manager.route(shape, 4, parse(source), parse(target))
    backward = manager.route(shape, 4, parse(gradient), parse(source).summed())
    x = torch.randn(parse(source).local_shape(shape, (2, 2)), requires_grad=True)

    def function(x):
        return redistribute(x, forward, backward, Rank((2, 2), (0, 0))).sum()

    capture = Trace(example_call(function, (x,), None)).capture
    assert capture.gap is None
    assert any(NodeInfo(node).function for node in capture.graph.nodes)


def test_running_needs_a_group_and_the_right_piece():
    route = ShapeConsistencyManager(Mesh((2,))).route((4,), 4, parse("S0"), parse("R"))
    with pytest.raises(snugfit.SnugfitError, match="made for planning"):
        follow(torch.ones(2), route, Rank((2,), (0,)))
    with pytest.raises(ValueError, match=r"piece of shape \(2,\)"):
        follow(torch.ones(4), route, Rank((2,), (0,)))
