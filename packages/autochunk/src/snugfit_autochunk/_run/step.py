"""A planned training step, as its runner sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any, Protocol

from torch import fx

from snugfit.internal.graphs import Absence, give_results
from snugfit.internal.memory import Timeline, Use
from snugfit.internal.sizes import Values
from snugfit.plugin import GraphFacts, LoopSummary, TensorMetadata
from snugfit_autochunk._search.decisions import Decisions


@dataclass(frozen=True)
class StepPlan:
    start: Callable[..., Generator[Any, Any, Any]]
    """Given the inputs, it yields the results, is sent the roots' cotangents, and yields each gradient."""
    code: str
    timeline: Timeline
    rematerialised: int
    """How many operations run more than once."""
    rematerialised_seconds: float
    loops: Sequence[LoopSummary]
    decisions: Decisions
    cotangent_layouts: Sequence[TensorMetadata] | None
    """None where the one root's cotangent is taken as 1, and what is yielded must be scaled."""
    groups: Sequence[Sequence[int]]
    """The targets of the gradients, in runs that are ready at once."""
    absent: Callable[[frozenset[Absence]], set[int]]
    inputs_read_later: Sequence[int]
    results_read_later: Sequence[int]
    fetches: Collection[frozenset[int]]
    """The offloaded inputs that it needs on the device together."""
    values: Values | None = None
    """Those of its symbols, in the call that it is given to."""

    def beside(self, size: int) -> StepPlan:
        """With `size` bytes more alive throughout."""
        return replace(
            self,
            timeline=self.timeline.beside({Use.WORKSPACE: size}),
            loops=[replace(loop, peak_bytes=loop.peak_bytes + size) for loop in self.loops],
        )

    def after(self, forward: StepPlan) -> StepPlan:
        """With the figures of both, where this plan starts over once `forward` has given the results."""
        turn = forward.timeline.seconds
        later = (replace(each, start_seconds=turn + (each.start_seconds or 0)) for each in self.loops)
        timeline = replace(forward.timeline.then(self.timeline), forward_seconds=turn, kept_bytes=None)
        return replace(self, timeline=timeline, loops=[*forward.loops, *later])


class Plans(Protocol):
    """Which results get a cotangent is known only in the backward pass, so plans are asked for as it runs."""

    expected: tuple[int, ...]
    is_random: bool

    def ahead(self) -> tuple[tuple[int, ...], StepPlan]: ...

    def in_their_place(self) -> Plans | None: ...

    def again(self, roots: tuple[int, ...]) -> StepPlan: ...


def inputs_read_later(joint: GraphFacts) -> list[int]:
    read, inputs = storages_read_later(joint), (node for node in joint.nodes if node.op == "placeholder")
    return [at for at, node in enumerate(inputs) if node in read]


def storages_read_later(joint: GraphFacts) -> set[fx.Node]:
    return {joint.nodes[source].storage for node in backward_pass(joint) for source in node.all_input_nodes}


def backward_pass(joint: GraphFacts) -> list[fx.Node]:
    return list(dropwhile(lambda node: node.target is not give_results, joint.nodes))[1:-1]
