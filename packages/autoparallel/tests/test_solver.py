"""The solver against brute force on small graphs, and on synthetic networks of real size."""

import itertools
import math
import os

import numpy as np
import pytest

from snugfit import BudgetError
from snugfit_autoparallel._solver import elimination as _elimination
from snugfit_autoparallel._solver import integer_program as _program
from snugfit_autoparallel._solver.cost_graph import CostGraph
from snugfit_autoparallel._solver.parts import Edge, Holding, Vertex
from snugfit_autoparallel._solver.solver import Solver


def random_graph(seed, *, can_shrink=False):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 7))
    sizes = rng.integers(1, 4, count) + (rng.random(count) < 0.3)
    unit = int(rng.choice([1, 1000, 10**10]))

    def costs(*shape):
        seconds = 10 ** rng.uniform(-6, 0, shape) * (rng.random(shape) < 0.8)
        seconds[rng.random(shape) < 0.1] = np.inf
        holdings = [
            Holding(rng.integers(0, 10, shape) * unit + rng.integers(0, 3, shape), start, start + length)
            for start, length in rng.integers(0, 6, (rng.integers(0, 3), 2)).tolist()
        ]
        return seconds, holdings

    vertices = [
        Vertex(
            *costs(size),
            kind=int(size) if can_shrink and rng.random() < 0.4 else None,
            is_trivial=can_shrink and rng.random() < 0.5,
        )
        for size in sizes
    ]
    ends = [
        sorted(rng.choice(count, 2, replace=False).tolist()) for _ in range(rng.integers(0, 2 * count - 1))
    ]
    return CostGraph(vertices, [Edge(a, b, *costs(sizes[a], sizes[b])) for a, b in ends])


def every_plan(graph):
    return itertools.product(*(range(len(vertex.seconds)) for vertex in graph.vertices))


def allowed_costs(graph):
    timed = ((graph.seconds(plan), plan) for plan in every_plan(graph))
    return [(seconds, graph.peak_bytes(plan)) for seconds, plan in timed if math.isfinite(seconds)]


def network(blocks, *, is_repeated=False, seed=0):
    """Residual blocks on a 2×4 mesh. A choice is a layout of five kinds on each axis; 0 replicates."""
    rng = np.random.default_rng(seed)
    layouts = np.array(list(itertools.product(range(5), repeat=2)))
    shares = 1 / np.where(layouts > 0, [2, 4], 1).prod(axis=1)
    moves = ((layouts[:, None] != layouts[None]) * np.where(layouts > 0, [1.0, 1.5], 0.05)[:, None]).sum(
        axis=2
    )
    weight_layouts = np.flatnonzero((layouts < 3).all(axis=1))
    # Only layouts 3 and 4 of an operator split its weight.
    needs = np.maximum(layouts - 2, 0) @ [5, 1]
    end = 2 * (11 * blocks + 1)
    vertices, edges, steps = [], [], itertools.count()

    def operator(inputs, kind, nbytes, weight_bytes=0):
        step = next(steps)
        if weight_bytes:
            state = Holding((4 * weight_bytes * shares[weight_layouts]).astype(np.int64), 0, end)
            seconds = weight_bytes * shares[weight_layouts] / 3e10
            vertices.append(Vertex(seconds, [state], kind and (kind, "weight"), weight_bytes < 1e5))
            gathered = weight_bytes * shares[needs] * (weight_layouts[:, None] != needs)
            copy = Holding(gathered.astype(np.int64), end - step - 1, end - step)
            seconds = moves[np.ix_(weight_layouts, needs)] * weight_bytes / 2e10
            edges.append(Edge(len(vertices) - 1, len(vertices), seconds, [copy]))
        seconds = nbytes * shares * rng.uniform(1, 1.5, 25) / (2e10 if weight_bytes > 1e5 else 5e11)
        if weight_bytes > 1e5:  # Splitting a weight saves memory but costs a reduction.
            seconds += nbytes * (layouts > 2).sum(axis=1) / 2e11
        saved = Holding((nbytes * shares * rng.uniform(1, 2, 25)).astype(np.int64), step, end - step)
        for source in inputs:
            copy = Holding((nbytes * shares * (moves > 0)).astype(np.int64), step, end - step)
            edges.append(Edge(source, len(vertices), moves * nbytes / 2e11, [copy]))
        vertices.append(Vertex(seconds, [saved], kind, is_trivial=not weight_bytes))
        return len(vertices) - 1

    last = operator([], None, 1e8, 1e6)
    for block in range(blocks):
        depth = 2 if is_repeated else 4 * block // blocks
        skip, nbytes = last, 1e8 / 2**depth
        for place, weight_bytes in enumerate([2e5, 1e3, 0, 4e5, 1e3, 0, 2e5, 1e3, 0, 0, 0]):
            inputs = [last, skip] if place == 9 else [last]
            last = operator(inputs, place + 1 if is_repeated else None, nbytes, weight_bytes * 4**depth)
    return CostGraph(vertices, edges)


def halfway_budget(graph):
    quick = Solver(graph, time_limit_seconds=0)
    return (quick.solve().peak_bytes + quick.smallest().peak_bytes) // 2


def check_against_brute_force(graph, seed):
    costs = allowed_costs(graph)
    if not costs:
        with pytest.raises(ValueError, match="forbidden"):
            Solver(graph).solve()
        return
    least = min(peak for _, peak in costs)
    peaks = sorted({peak for _, peak in costs if peak <= min(costs)[1]})
    binding = peaks[seed % len(peaks)]
    for budget in {None, max(binding - seed % 2, least)}:
        limit = math.inf if budget is None else budget
        solution = Solver(graph, budget).solve()
        assert solution.seconds == pytest.approx(min(s for s, peak in costs if peak <= limit), rel=1e-8)
        assert solution.seconds == graph.seconds(solution.choices)
        assert solution.peak_bytes == graph.peak_bytes(solution.choices) <= limit
        assert solution.gap < 1e-4
    solver = Solver(graph, least - 1)
    if seed % 4 == 0:
        assert solver.smallest().peak_bytes == least
    if least:
        with pytest.raises(BudgetError) as refusal:
            solver.solve()
        assert refusal.value.minimum_bytes == least


def test_equals_brute_force_and_prints_nothing(capfd):
    for seed in range(200):
        check_against_brute_force(random_graph(seed), seed)
    assert capfd.readouterr() == ("", "")


def test_is_exact_where_elimination_only_bounds(monkeypatch):
    monkeypatch.setattr(_elimination, "_MAX_TABLE_SIZE", 1)
    for seed in range(200, 220):
        check_against_brute_force(random_graph(seed), seed)


def test_simplification_keeps_seconds_and_peak():
    for seed in range(100):
        graph = random_graph(seed, can_shrink=True)
        small = graph.simplify_graph()
        small = small.simplify_graph() if seed % 2 else small
        for plan in every_plan(small):
            assert small.seconds(plan) == pytest.approx(graph.seconds(small.expand(plan)), rel=1e-12)
            assert small.peak_bytes(plan) == graph.peak_bytes(small.expand(plan))
        costs = allowed_costs(graph)
        if costs and all(vertex.kind is None for vertex in graph.vertices):
            assert Solver(small).solve().seconds == pytest.approx(min(costs)[0], rel=1e-9)


def test_dropping_choices_keeps_the_best_plan_of_every_budget():
    for seed in range(60):
        graph = random_graph(seed)
        kept = allowed_costs(graph.simplify_graph())
        for seconds, peak in allowed_costs(graph):
            assert any(s <= seconds * (1 + 1e-12) and p <= peak for s, p in kept)


def test_views_pass_a_split_through_and_a_weight_still_trades_time_for_memory():
    weight = Vertex(np.array([0.0, 0.1]), [Holding(np.array([80, 10]), 0, 1)])
    views = [Vertex(np.zeros(2), is_trivial=True)] * 3
    edges = [Edge(index, index + 1, 1 - np.eye(2)) for index in range(4)]
    small = CostGraph([weight, *views, Vertex(np.zeros(2))], edges).simplify_graph()
    assert len(small.vertices) == 2
    assert Solver(small).solve().choices == [0] * 5
    assert Solver(small, 79).solve().choices == [1] * 5


def test_known_plans_survive_simplification():
    def vertex(seconds, nbytes):
        return Vertex(np.array(seconds), [Holding(np.array(nbytes), 0, 1)], kind="block")

    small = CostGraph([vertex([1.0, 2.0], [5, 1]), vertex([3.0, 1.0], [1, 7])], []).simplify_graph()
    assert Solver(small).solve().seconds == 3
    assert Solver(small).solve([1, 0], [0, 1]).choices == [0, 1]
    assert Solver(small, 8).solve([0, 1]).choices == [1, 1]
    with pytest.raises(BudgetError) as refusal:
        Solver(small, 1).solve([1, 0])
    assert refusal.value.minimum_bytes == 2
    assert Solver(small, 2).solve([1, 0]).choices == [1, 0]


def test_a_tie_that_forbids_every_plan_is_undone():
    differ = np.array([[np.inf, 1.0], [2.0, np.inf]])
    graph = CostGraph([Vertex(np.zeros(2), kind="block")] * 2, [Edge(0, 1, differ)])
    assert Solver(graph.simplify_graph()).solve().choices == [0, 1]


def test_the_time_limit_gives_a_plan_and_its_gap():
    small = network(4).simplify_graph()
    budget = halfway_budget(small)
    hurried, best = (Solver(small, budget, time_limit_seconds=limit).solve() for limit in (0, math.inf))
    assert hurried.peak_bytes <= budget
    assert 1e-3 < hurried.gap < 1
    assert hurried.seconds * (1 - hurried.gap) <= best.seconds <= hurried.seconds


@pytest.mark.parametrize(("blocks", "is_repeated"), [(16, False), (32, True)])
def test_networks_of_real_size(blocks, is_repeated):
    graph = network(blocks, is_repeated=is_repeated)
    small = graph.simplify_graph()
    budget = halfway_budget(small)
    solution = Solver(small, budget, time_limit_seconds=math.inf).solve()
    assert len(small.vertices) < len(graph.vertices) * (0.05 if is_repeated else 0.7)
    assert solution.gap <= 1.001e-3
    assert solution.peak_bytes == graph.peak_bytes(solution.choices) <= budget

    with pytest.raises(BudgetError) as refusal:
        Solver(small, 1).solve()
    minimum = refusal.value.minimum_bytes
    assert Solver(small, minimum, time_limit_seconds=0).solve().peak_bytes <= minimum


def test_only_the_stray_lines_of_highs_are_filtered(capfd):
    with _program._without_stray_lines():
        os.write(1, b"HighsMipSolverData::transformNewIntegerFeasibleSolution tmpSolver.run();\nstep 3\n")
    assert capfd.readouterr().out == "step 3\n"


def test_an_empty_graph():
    assert Solver(CostGraph([], []).simplify_graph(), 0).solve().choices == []


def test_malformed_input_is_named():
    pair = [Vertex(np.zeros(2)), Vertex(np.zeros(3))]
    with pytest.raises(ValueError, match=r"edge 0 -> 1 needs arrays of shape \(2, 3\)"):
        CostGraph(pair, [Edge(0, 1, np.zeros((3, 2)))])
    with pytest.raises(ValueError, match="source < target"):
        CostGraph(pair, [Edge(1, 0, np.zeros((3, 2)))])
    with pytest.raises(ValueError, match="negative or NaN"):
        CostGraph([Vertex(np.array([np.nan]))], [])
    with pytest.raises(ValueError, match="needs 2 choices"):
        Solver(CostGraph(pair, [])).solve([0])
