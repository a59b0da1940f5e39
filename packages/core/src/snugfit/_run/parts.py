"""Runs a call that has a gap, one graph at a time. A graph that comes again is not analysed again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._graph.fitted import FittedGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._hardware.settings import Settings
from snugfit._plan.cache import contents_of
from snugfit._plan.choice import Chooser
from snugfit._plan.ledger import Ledger
from snugfit._plan.traces import Analysed, Trace
from snugfit._run.net import Net
from snugfit._torch_private import plain_dispatch

# In nodes, which take about 3 KB each with their facts.
_MOST_KEPT = 20_000


class _Part(Analysed):
    @cached_property
    def as_it_is(self) -> Callable[..., Any]:
        return _runnable(self.graph)


def _runnable(graph: fx.Graph) -> Callable[..., Any]:
    return fx.GraphModule(torch.nn.Module(), graph, "Part").forward


class PartRunner:
    """One thread at a time may use it."""

    def __init__(self, chooser: Chooser, net: Net) -> None:
        self._chooser, self._net, self._parts = chooser, net, OrderedDict[Hashable, _Part]()

    def run(self, call: Call, trace: Trace, ledger: Ledger) -> Any:
        before, seen, saved = ledger.held_bytes, [0], 0

        def choose(
            graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int
        ) -> tuple[_Part, FittedGraph | None]:
            nonlocal saved
            part, ledger.held_bytes = self._analysed(graph), before + held
            seen.append(held + saved + part.peak_bytes)
            saved += part.facts.step.saved_bytes if part.facts.step else 0
            fitted = self._chooser.for_part(part, ledger)
            fitted = None if part.writes_into_shared_memory(inputs) else fitted
            ledger.note((fitted or part).peak_bytes)
            self._chooser.before_running(part, seen[-1], ledger)
            return part, fitted

        def run_part(graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int) -> Any:
            part, fitted = self._net.attempt(partial(choose, graph, inputs, held)) or (None, None)
            if fitted is None:
                return (part.as_it_is if part else _runnable(graph))(*inputs)
            with plain_dispatch():
                return fitted.module.forward(*inputs)

        result = trace.capture.run_in_parts(call, run_part)
        trace.seen_peak = max(seen)
        return result

    def _analysed(self, graph: fx.Graph) -> _Part:
        # A hook is new in each call, and it or a custom `Function` may hold that call's data.
        if any(NodeInfo(node).statement not in (None, "grad mode") for node in graph.nodes):
            return _Part(graph)
        key = contents_of(graph), Settings.now(), tuple(NodeInfo(node).held_until for node in graph.nodes)
        part = self._parts[key] = self._parts.get(key) or _Part(graph)
        self._parts.move_to_end(key)
        while len(self._parts) > 1 and sum(len(x.graph.nodes) for x in self._parts.values()) > _MOST_KEPT:
            self._parts.popitem(last=False)
        return part
