"""The graphs between a call's gaps. One that comes again is not analysed or planned again.

A float that Python works out from the data, as in `x / x.max().item()`, differs in each call. Once it has
been seen to, it is a symbol.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import fx

from snugfit._graph.fitted import SymbolicGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._graph.sized import mapped
from snugfit._hardware.settings import Settings
from snugfit._plan.cache import contents_of
from snugfit._plan.replay import as_it_stands
from snugfit._plan.traces import Analysed
from snugfit._sizes.symbols import Symbols
from snugfit._torch_private import unobserved

# In nodes, which take about 3 KB each with their facts.
_MOST_KEPT = 20_000


class Subgraph(Analysed):
    cause = "a part between graph breaks"

    def __init__(self, graph: fx.Graph, varying: Collection[str] = ()) -> None:
        super().__init__(graph)
        self.numbers, self.varying = floats_in(graph), varying
        self.symbolic = (
            _with_symbols(graph, {name: self.numbers[name] for name in varying}) if varying else None
        )
        self.takes_symbols = True
        """False once planning with them has failed."""

    @cached_property
    def as_it_is(self) -> Callable[..., Any]:
        return runnable(self.graph) if self.symbolic is None else as_it_stands(self.symbolic.graph)


class Subgraphs:
    def __init__(self) -> None:
        self._kept = OrderedDict[Hashable, Subgraph]()

    def like(self, graph: fx.Graph, floats: dict[str, Any]) -> Subgraph:
        """With `floats`, which are those in `graph`, it computes the same."""
        # A hook is new in each call, and it or a custom `Function` may hold that call's data.
        if any(NodeInfo(node).statement not in (None, "grad mode") for node in graph.nodes):
            return Subgraph(graph)
        contents = contents_of(graph, lambda node: _replaced(node, 0, lambda name, value: float))
        key = contents, Settings.now(), tuple(NodeInfo(node).held_until for node in graph.nodes)
        part = self._kept.get(key) or Subgraph(graph)
        changed = {name for name, value in floats.items() if repr(value) != repr(part.numbers[name])}
        if changed.difference(part.varying):
            part = Subgraph(graph, sorted(changed.union(part.varying)))
        self._kept[key] = part
        self._kept.move_to_end(key)
        while len(self._kept) > 1 and sum(len(x.graph.nodes) for x in self._kept.values()) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return part


def runnable(graph: fx.Graph) -> Callable[..., Any]:
    return fx.GraphModule(torch.nn.Module(), graph, "Part").forward


def floats_in(graph: fx.Graph) -> dict[str, Any]:
    """The floats that may become symbols, by a name for their place."""
    found: dict[str, Any] = {}
    for at, node in enumerate(graph.nodes):
        _replaced(node, at, found.setdefault)
    return found


def _replaced(node: fx.Node, at: int, replace: Callable[[str, float], Any]) -> tuple[Any, ...]:
    """Its arguments. Only an element-wise operator's floats are sure not to bear on a shape or a price."""
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return node.args
    return tuple(
        replace(f"number{at}_{place}", each) if type(each) is float and math.isfinite(each) else each
        for place, each in enumerate(node.args)
    )


def _with_symbols(source: fx.Graph, values: dict[str, Any]) -> SymbolicGraph:
    graph, symbols = mapped(source, lambda value: value), Symbols()
    with unobserved(), symbols.followed():
        made = {name: symbols.new(name, value) for name, value in values.items()}
    for at, node in enumerate(graph.nodes):
        node.args = _replaced(node, at, made.get)
    return SymbolicGraph(graph, values)
