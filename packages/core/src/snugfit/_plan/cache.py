"""Fitted graphs, kept by what their source computes. They hold no tensor, so they outlive a trace."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from snugfit._graph.effects import is_differentiable
from snugfit._graph.fitted import FittedGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._hardware.calibration import calibrate
from snugfit._operators.values import freeze, substitute
from snugfit._plan.hooks import fit_graph
from snugfit._plan.traces import Analysed
from snugfit._python.collector import without_collections
from snugfit._python.interrupts import interruptible

_MOST_PLANS = 32


class _Contents(tuple[Any, ...]):
    """Those of a graph that many nodes call, which are hashed only once."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


_CONTENTS = WeakKeyDictionary[fx.Graph, _Contents]()


class PlanCache:
    def __init__(self, fuse: bool, compile: bool, host_bytes: Callable[[torch.device], int]) -> None:
        self.fuse, self._compile, self.host_bytes = fuse, compile, host_bytes
        self._lock = threading.RLock()
        self._made: OrderedDict[Hashable, FittedGraph] = OrderedDict()
        self.on_plan: Callable[[str], None] = lambda cause: None

    @without_collections()
    def get(self, source: Analysed, budget: int | None, saves_nothing: bool = False) -> FittedGraph:
        """Raises `BudgetError`."""
        if source.keeps_its_plan:
            return self._fit(source, budget, saves_nothing)
        symbols = source.symbolic and tuple(source.symbolic.values)
        key = _contents(source), symbols, budget, self.host_bytes(source.device), saves_nothing
        with self._lock:
            if key not in self._made:
                fitted = self._fit(source, budget, saves_nothing)
                if any(NodeInfo(node).statement in ("hook", "module hook") for node in source.graph.nodes):
                    return fitted  # A hook is new in each trace, and may hold a batch.
                self._made[key] = fitted
                if len(self._made) > _MOST_PLANS:
                    self._made.popitem(last=False)
            self._made.move_to_end(key)
            return self._made[key]

    @interruptible
    def _fit(self, source: Analysed, budget: int | None, saves_nothing: bool) -> FittedGraph:
        calibrate(source.device, budget)
        options = self.fuse, self._compile, saves_nothing, source.symbolic, self.host_bytes(source.device)
        fitted = fit_graph(source.graph, source.facts, budget, *options)
        self.on_plan(source.cause)
        return fitted


def _contents(source: Analysed) -> Hashable:
    # The prices stand for torch's settings, such as its number of threads.
    return contents_of(source.graph), tuple(k.cost.temporary_bytes for k in source.facts.nodes.values())


def contents_of(graph: fx.Graph, args_of: Callable[[fx.Node], Any] = attrgetter("args")) -> tuple[Any, ...]:
    """Equal for graphs that compute the same."""
    position, differentiable = (
        {node: f"%{at}" for at, node in enumerate(graph.nodes)},
        is_differentiable(graph),
    )

    def describe(node: fx.Node) -> Any:
        info = NodeInfo(node)
        if node.op == "placeholder":
            gradient = differentiable and (info.requires_grad, info.is_leaf, info.has_gradient)
            return info.tensor_meta, info.lazy_bits, info.is_fetched, gradient
        arguments = substitute((args_of(node), node.kwargs), fx.Node, position.__getitem__)
        return _callee_of(node), freeze(arguments), differentiable and info.grad_enabled, info.cached

    return tuple(map(describe, graph.nodes))


def _callee_of(node: fx.Node) -> Hashable:
    """A custom `Function`'s node has a new target in each trace, and says which of those are the same."""
    if (body := NodeInfo(node).body) is not None:
        return _CONTENTS.get(body) or _CONTENTS.setdefault(body, _Contents(contents_of(body)))
    if (function := NodeInfo(node).function) is None:
        return node.target
    if not (function.backward and function.backward.is_pure):
        return function.key
    read = tuple(each.target for each in function.body.find_nodes(op="placeholder"))
    adjoints = tuple((each.graph, *each.operands) for each in function.backward.adjoints)
    return function.key, contents_of(function.body), read, adjoints
