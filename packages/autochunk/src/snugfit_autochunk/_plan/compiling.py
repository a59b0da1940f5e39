"""Compiles a plan, and keeps it within its budget."""

import json
from dataclasses import replace

from snugfit import BudgetError
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import followed, only_numbers
from snugfit_autochunk._plan.building import Built, fastest
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.sized import searched
from snugfit_autochunk._plan.stored import remembered
from snugfit_autochunk._search.select import Catalogue

_MOST_COMPILES, _SHARE_BEFORE_INDUCTOR = 3, 0.8


def compiled(built: Built, budget: int | None) -> Built:
    """Inductor's code may need more than the operators that it replaces. Smaller pieces make room for it."""
    from snugfit_autochunk._compile import compile_graph

    limit = built.facts.peak_bytes if budget is None else budget
    tried: list[Built] = []
    candidate: Built | None = built
    while candidate is not None and len(tried) < _MOST_COMPILES:
        graph, complete = compile_graph(candidate.graph, candidate.facts, limit)
        with only_numbers():
            tried.append(replace(candidate, graph=graph, facts=analyse(graph, built.facts.device)))
        smaller = int(candidate.facts.peak_bytes * _SHARE_BEFORE_INDUCTOR)
        candidate = None if complete else _smaller(candidate, smaller)
    return min(tried, key=lambda each: each.facts.seconds)


def _smaller(built: Built, budget: int) -> Built | None:
    """In the same order."""

    def search(catalogue: Catalogue, limit: int | None) -> Built | None:
        def fresh() -> Built | None:
            return fastest(built.planner or Planner(catalogue, built.decisions.orders), limit or budget)

        return remembered(catalogue, (json.dumps(built.decisions), limit), fresh)

    if not followed():
        return search(built.catalogue, budget)
    try:
        return searched(built.catalogue.program.graph, built.catalogue.program.facts, budget, search)
    except BudgetError:
        return None
