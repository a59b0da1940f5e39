"""Runs a call that has a gap, one graph at a time."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._errors import BudgetError
from snugfit._graph.fitted import FittedGraph
from snugfit._plan.choice import Chooser
from snugfit._plan.ledger import Ledger
from snugfit._plan.parts import Subgraph, Subgraphs, floats_in, runnable
from snugfit._plan.traces import Trace
from snugfit._python.interrupts import must_propagate
from snugfit._run.net import Net
from snugfit._sizes.conditions import CallValues, Values
from snugfit._sizes.symbols import with_values
from snugfit._torch_private import plain_dispatch


class PartRunner:
    """One thread at a time may use it."""

    def __init__(self, chooser: Chooser, net: Net) -> None:
        self._chooser, self._net, self._parts = chooser, net, Subgraphs()

    def run(self, call: Call, trace: Trace, ledger: Ledger) -> Any:
        before, seen, saved = ledger.held_bytes, [0], 0

        def prepare(graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int) -> Callable[..., Any]:
            nonlocal saved
            floats, ledger.held_bytes = floats_in(graph), before + held
            part = self._parts.like(graph, floats)
            seen.append(held + saved + part.peak_bytes)
            saved += part.facts.step.saved_bytes if part.facts.step else 0
            fitted, values = self._planned(part, graph, floats, ledger)
            fitted = None if part.writes_into_shared_memory(inputs) else fitted
            if fitted and part.facts.step:  # It keeps a copy of what it writes into, to run again from.
                ledger.saved_bytes += sum(inputs[at].nbytes for at in part.written_inputs)
            ledger.note((fitted or part).peak_bytes)
            ledger.entry.note_graph(part.peak_bytes, (fitted or part).peak_bytes, fitted)
            self._chooser.before_running(part, seen[-1], ledger)
            forward = part.as_it_is if fitted is None else plain_dispatch()(fitted.module.forward)
            return partial(_with_values, forward, values)

        def run_part(graph: fx.Graph, inputs: Sequence[torch.Tensor], held: int) -> Any:
            return (self._net.attempt(partial(prepare, graph, inputs, held)) or runnable(graph))(*inputs)

        device, undoably = self._chooser.shared_device, getattr(trace.capture, "run_or_take_back", None)
        undoably = undoably if device and device.takes_calls_back and not ledger.is_part else None
        ledger.can_take_back = undoably is not None
        result = (undoably or trace.capture.run_in_parts)(call, run_part)
        trace.seen_peak = max(seen)
        return result

    def _planned(
        self, part: Subgraph, graph: fx.Graph, values: Values, ledger: Ledger
    ) -> tuple[FittedGraph | None, Values | None]:
        """`part` is like `graph`. With the values to run at, if it has symbols."""
        if part.symbolic is None:
            return self._chooser.for_part(part, ledger), None
        handled = sys.exception()
        try:
            if part.takes_symbols:
                if (fitted := self._chooser.for_part(part, ledger)) is None:
                    return None, values
                if bound := fitted.at_sizes and fitted.at_sizes.bound(values):
                    return fitted, {**values, **bound[0]}
        except Exception as error:
            if must_propagate(error, handled):
                raise
            part.takes_symbols = isinstance(error, BudgetError)
        return self._chooser.for_part(Subgraph(graph), ledger), values


def _with_values(forward: Callable[..., Any], values: Values | None, *inputs: torch.Tensor) -> Any:
    with with_values(None if values is None else CallValues(values)):
        return forward(*inputs)
