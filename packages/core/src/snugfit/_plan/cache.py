"""Fitted graphs, kept by what their source computes. They hold no tensor, so they outlive a trace."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import fx

from snugfit._graph.fitted import FittedGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._operators.values import freeze, substitute
from snugfit._plan.hooks import fit_graph
from snugfit._plan.traces import Analysed, callee_of
from snugfit._python.interrupts import interruptible

_MOST_PLANS = 32
# Loops found for one peak are tried first for peaks within this factor of it.
_NEARBY = 2.5


class PlanCache:
    def __init__(self, fuse: bool, compile: bool) -> None:
        self.fuse, self._compile = fuse, compile
        self._lock = threading.RLock()
        self._made: OrderedDict[Hashable, tuple[int, int, int | None, FittedGraph]] = OrderedDict()

    def get(self, source: Analysed, budget: int | None, saves_nothing: bool = False) -> FittedGraph:
        """Raises `BudgetError`."""
        key = (_contents(source), budget, saves_nothing)
        with self._lock:
            if key not in self._made:
                fitted = self._fit(source, budget, saves_nothing)
                if any(NodeInfo(node).statement in ("hook", "module hook") for node in source.graph.nodes):
                    return fitted  # A hook is new in each trace, and may hold a batch.
                self._made[key] = source.outline, source.peak_bytes, budget, fitted
                if len(self._made) > _MOST_PLANS:
                    self._made.popitem(last=False)
            self._made.move_to_end(key)
            return self._made[key][-1]

    @interruptible
    def _fit(self, source: Analysed, budget: int | None, saves_nothing: bool) -> FittedGraph:
        similar = None
        for outline, peak, its_budget, fitted in self._made.values():
            if outline == source.outline and _near(peak, source.peak_bytes) and _near(its_budget, budget):
                similar = fitted
        return fit_graph(source.graph, source.facts, budget, self.fuse, self._compile, similar, saves_nothing)


def _near(a: int | None, b: int | None) -> bool:
    return a is not None and b is not None and max(a, b) <= _NEARBY * min(a, b)


def _contents(source: Analysed) -> Hashable:
    position = {node: f"%{at}" for at, node in enumerate(source.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            info = NodeInfo(node)
            return info.tensor_meta, source.differentiable and (
                info.requires_grad,
                info.is_leaf,
                info.has_gradient,
            )
        arguments = substitute((node.args, node.kwargs), fx.Node, position.__getitem__)
        return callee_of(node), freeze(arguments), source.differentiable and NodeInfo(node).grad_enabled

    # The prices stand for torch's settings, such as its number of threads.
    return tuple(map(describe, source.graph.nodes)), tuple(
        k.cost.temporary_bytes for k in source.facts.nodes.values()
    )
