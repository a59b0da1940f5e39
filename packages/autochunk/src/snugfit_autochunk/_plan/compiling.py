"""Compiles a plan, and keeps it within its budget."""

from dataclasses import replace
from functools import partial

from snugfit.internal.planning import analyse
from snugfit_autochunk._plan.building import Built, fastest
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.stored import remembered

_MOST_COMPILES, _SHARE_BEFORE_INDUCTOR = 3, 0.8


def compiled(built: Built, budget: int | None) -> Built:
    """Inductor's code may need more than the operators that it replaces. Smaller pieces make room for it."""
    from snugfit_autochunk._compile import compile_graph

    limit = built.facts.peak_bytes if budget is None else budget
    tried: list[Built] = []
    candidate: Built | None = built
    while candidate is not None and len(tried) < _MOST_COMPILES:
        graph, complete = compile_graph(candidate.graph, candidate.facts, limit)
        tried.append(replace(candidate, graph=graph, facts=analyse(graph, built.facts.device)))
        smaller = int(candidate.facts.peak_bytes * _SHARE_BEFORE_INDUCTOR)
        search = partial(_like, candidate, smaller)
        candidate = None if complete else remembered(built.catalogue, (candidate.decisions, smaller), search)
    return min(tried, key=lambda each: each.facts.seconds)


def _like(built: Built, budget: int) -> Built | None:
    return fastest(built.planner or Planner(built.catalogue, built.decisions.orders), budget)
