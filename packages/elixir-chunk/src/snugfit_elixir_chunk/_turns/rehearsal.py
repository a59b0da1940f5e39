"""Finds a budget for all the calls that some code makes, though the first of them may be refused.

Each call is planned and answered with zeros, so the code goes on to the next.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from snugfit import BudgetError
from snugfit.internal.planning import Trace
from snugfit.plugin import Call, TensorMetadata
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.neighbours import Neighbours
from snugfit_elixir_chunk._offload.problem import Setup
from snugfit_elixir_chunk._offload.resident import ResidentRuntime
from snugfit_elixir_chunk._offload.setup import offload

# What the code holds grows as it goes. Each call is planned beside this many times as much, and so only once.
_GROWTH = 2


class CannotRehearse(Exception):
    """What the call returns is not known, so the rehearsal ends."""


class _Finding(NamedTuple):
    trace: Trace | None
    least_bytes: int | None
    """Beside what others hold. None if it fits beside `held_bytes`, which saves the search for a minimum."""
    held_bytes: int


class _Holding(Neighbours):
    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def held_bytes(self, inputs: Sequence[torch.Tensor]) -> int:
        return self._nbytes


class Rehearsal:
    def __init__(self, budget_bytes: int) -> None:
        self.least_bytes, self.cause = budget_bytes, ""
        """A budget that suits all the calls so far, and what has raised it."""
        self._found: dict[Hashable, _Finding] = {}

    def note(self, name: str, nbytes: int) -> None:
        if nbytes > self.least_bytes:
            self.least_bytes, self.cause = nbytes, name

    def answer(self, name: str, setup: Setup, call: Call) -> Any:
        """The model must be at rest."""
        key = name, getattr(call.function, "__name__", None), call.key
        held = setup.neighbours.held_bytes(call.tensors)
        if (found := self._found.get(key)) is None or (found.least_bytes is None and held > found.held_bytes):
            found = self._found[key] = self._planned(setup, call, _GROWTH * held)
        if found.least_bytes is not None:
            self.note(name, found.least_bytes + held)
        trace = found.trace
        if trace is None or trace.capture.gap is not None or not hasattr(trace.capture, "result"):
            raise CannotRehearse(name)
        outputs: Any = trace.graph.output_node().args[0]
        values = (trace.facts.nodes[each].value for each in outputs)
        return trace.capture.result(call, [_zeros(each, setup.device) for each in values])

    def _planned(self, setup: Setup, call: Call, held_bytes: int) -> _Finding:
        limits, weights = setup.limits, Holdings(setup.model, False)
        device = replace(limits.device, nbytes=self.least_bytes)
        setup = setup._replace(limits=limits._replace(device=device), neighbours=_Holding(held_bytes))
        resident = ResidentRuntime(setup, weights, call)
        try:
            if not resident.holds_example():
                offload(setup, weights, call, lambda *_: True)
        except BudgetError as error:
            if (minimum := error.minimum_bytes or 0) <= self.least_bytes:  # It is for another budget.
                raise
            return _Finding(resident.trace, minimum - held_bytes, held_bytes)
        return _Finding(resident.trace, None, held_bytes)


def _zeros(like: TensorMetadata, device: torch.device) -> torch.Tensor:
    """Its strides are part of the next call's key."""
    last = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride, strict=True))
    flat = torch.zeros(last + 1 if like.numel else 0, dtype=like.dtype, device=device)
    return flat.as_strided(like.shape, like.stride)
