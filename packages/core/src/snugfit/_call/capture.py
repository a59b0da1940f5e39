"""What the capture hook returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from snugfit._call.call import Call

RunPart = Callable[[fx.Graph, Sequence[torch.Tensor], int], Sequence[torch.Tensor]]
"""`run(graph, inputs, held_bytes)` runs one part of a call, which already holds `held_bytes`."""


@dataclass(frozen=True)
class Gap:
    """Why a call could not be captured whole, and where."""

    reason: str
    place: str
    resumable: bool
    """Tracing can go on past it once the tensors there have their values."""

    def __str__(self) -> str:
        return f"{self.reason} {self.place}".rstrip()


class Capture(Protocol):
    """A call as a graph, and what it takes to make another call with that graph."""

    @property
    def graph(self) -> fx.Graph:
        """Takes tensors (the call's, then the model's) and returns a tuple of them. It ends at the gap."""

    @property
    def module(self) -> fx.GraphModule:
        """`graph`, ready to run."""

    @property
    def gap(self) -> Gap | None: ...

    @property
    def guard_bytes(self) -> int:
        """The most that `bind` allocates."""

    @property
    def constant_bytes(self) -> int:
        """What capturing allocated and keeps, such as a `torch.tensor([...])` in the model's code."""

    @property
    def has_side_effects(self) -> bool:
        """Whether the call changes Python objects, such as a cache among its arguments."""

    def is_current(self) -> bool:
        """False once the model has changed in a way that could change the graph."""

    def bind(self, call: Call) -> list[torch.Tensor] | None:
        """The graph's inputs for a call with the captured key; None if it would take another path."""

    def finish(self, call: Call, outputs: Sequence[torch.Tensor]) -> Any:
        """Makes the call's side effects from the graph's outputs, and returns its result."""

    def resembles(self, call: Call) -> bool:
        """Whether a call that differs in its sizes has values that take the captured branches."""

    def at_sizes(self, call: Call, sizes: Sequence[int]) -> Capture | None:
        """A capture of `call` with its lengths changed, for analysis alone; None if it cannot be had."""

    def run_in_parts(self, call: Call, run: RunPart) -> Any:
        """Makes a call that has a resumable gap, handing each graph between gaps to `run`."""
