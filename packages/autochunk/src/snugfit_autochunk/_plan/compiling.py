"""Compiles a plan, and keeps it within its budget."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from snugfit import BudgetError
from snugfit.internal.cache import store
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import followed, only_numbers
from snugfit_autochunk._plan.building import Built, fastest
from snugfit_autochunk._plan.fusing import fused
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._plan.sized import searched
from snugfit_autochunk._plan.stored import key_for, remembered
from snugfit_autochunk._search.select import Catalogue

_MOST_COMPILES, _SHARE_BEFORE_INDUCTOR = 3, 0.8


def with_faster_code(built: Built, budget: int | None, fuse: bool, compile: bool) -> Built:
    """Generated kernels come first, and Inductor gets what they leave."""

    def finish(each: Built) -> Built:
        return fused(each, budget) if fuse else each

    return _compiled(built, budget, finish) if compile else finish(built)


def _compiled(built: Built, budget: int | None, finish: Callable[[Built], Built]) -> Built:
    """Inductor's code may need more than the operators that it replaces. Smaller pieces make room for it."""
    from snugfit_autochunk._compile import compile_graph

    limit = built.facts.peak_bytes if budget is None else budget
    # Loading the code of the plans that lost in an earlier process would take seconds.
    key = key_for(built.catalogue.program, ("compiled", json.dumps(built.decisions), limit))
    best, tried = (store.read(key) or {}).get("best"), dict[int, Built]()
    for at, candidate in enumerate(islice(_ever_smaller(built), _MOST_COMPILES)):
        if best in (None, at):
            finished = finish(candidate)
            graph, complete = compile_graph(finished.graph, finished.facts, limit)
            with only_numbers():
                tried[at] = replace(candidate, graph=graph, facts=analyse(graph, built.facts.device))
            if complete or best == at:
                break
    best = min(tried, key=lambda at: tried[at].timeline.seconds, default=None)
    if len(tried) != 1:
        store.write(key, {"best": best})
    return built if best is None else tried[best]


def _ever_smaller(built: Built | None) -> Iterator[Built]:
    while built is not None:
        yield built
        built = _smaller(built, int(built.facts.peak_bytes * _SHARE_BEFORE_INDUCTOR))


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
