"""Fitted graphs, kept by what their source computes. They hold no tensor, so they outlive a trace."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import fx

from snugfit._call.interrupts import interruptible
from snugfit._collector import without_collections
from snugfit._errors import BudgetError
from snugfit._fit.traces import Analysed, callee_of
from snugfit._graph.facts import FittedGraph
from snugfit._graph.values import freeze, substitute
from snugfit._registry import ask
from snugfit._torch_private import unobserved

_MOST_PLANS = 32
# Loops found for one peak are tried first for peaks within this factor of it.
_NEARBY = 2.5


class Plans:
    def __init__(self, fuse: bool, compile: bool) -> None:
        self._options = {"fuse": fuse, "compile": compile}
        self._lock = threading.RLock()
        self._made: OrderedDict[Hashable, tuple[int, int, int | None, FittedGraph]] = OrderedDict()

    def get(self, source: Analysed, budget: int | None) -> FittedGraph:
        """Raises `BudgetError`."""
        key = (_contents(source), budget, "saves_nothing" in source.graph.output_node().meta)
        with self._lock:
            if key not in self._made:
                fitted = self._fit(source, budget)
                if any(node.meta.get("autograd") in ("hook", "module hook") for node in source.graph.nodes):
                    return fitted  # A hook is new in each trace, and may hold a batch.
                self._made[key] = source.outline, source.peak_bytes, budget, fitted
                if len(self._made) > _MOST_PLANS:
                    self._made.popitem(last=False)
            self._made.move_to_end(key)
            return self._made[key][-1]

    @interruptible
    def _fit(self, source: Analysed, budget: int | None) -> FittedGraph:
        similar = None
        for outline, peak, its_budget, fitted in self._made.values():
            if outline == source.outline and _near(peak, source.peak_bytes) and _near(its_budget, budget):
                similar = fitted
        with unobserved(), without_collections():
            arguments = {
                "graph": source.graph,
                "device": source.device,
                "budget_bytes": budget,
                "similar": similar,
                "facts": source.facts,
            }
            try:
                return ask("snugfit_fit_graph", **arguments, **self._options)  # type: ignore[no-any-return]
            except BudgetError as error:
                raise error.with_traceback(None) from None


def _near(a: int | None, b: int | None) -> bool:
    return a is not None and b is not None and max(a, b) <= _NEARBY * min(a, b)


def _contents(source: Analysed) -> Hashable:
    position = {node: f"%{at}" for at, node in enumerate(source.graph.nodes)}
    flags = ("requires_grad", "is_leaf", "has_gradient") if source.differentiable else ()

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            return node.meta["tensor_meta"], *(node.meta.get(key) for key in flags)
        arguments = substitute((node.args, node.kwargs), fx.Node, position.__getitem__)
        return callee_of(node), freeze(arguments), source.differentiable and node.meta.get("grad_enabled")

    # The prices stand for torch's settings, such as its number of threads.
    return tuple(map(describe, source.graph.nodes)), tuple(
        k.cost.temporary_bytes for k in source.facts.nodes.values()
    )
