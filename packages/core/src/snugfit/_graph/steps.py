"""A call that needs gradients, as one graph of its forward and backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch import fx

if TYPE_CHECKING:
    from snugfit._graph.facts import GraphFacts


Absence = tuple[object, int]
"""A node's target, and the number of one of its results."""
ABSENCES: ContextVar[set[Absence]] = ContextVar("absences")
"""While a joint graph runs: the gradients that a custom backward gave as None, and that zeros stand for."""


def give_results(*results: Any) -> Any:
    """In a joint graph: hands the forward's results to the caller, and takes the gradients of the seeds."""
    raise NotImplementedError("a joint graph runs as generated code")


def give_gradient(target: int, gradient: Any) -> None:
    """In a joint graph: hands over the gradient of input `target`, or of the call's output `~target`."""
    raise NotImplementedError("a joint graph runs as generated code")


class Differentiate(Protocol):
    def __call__(self, forward: fx.Graph, seeds: Sequence[int], *, divided: bool, early: bool) -> fx.Graph:
        """The joint graph of `forward`, or of a rewritten copy of it, given gradients for results `seeds`.

        It writes into nothing, and returns what stays alive after it. With `divided`, even dropouts can be
        looped over, but they draw otherwise. With `early`, the seed is a scalar whose gradient is taken as 1,
        so the backward pass need not wait for the caller, who must scale what it gives.

        A node's `meta` has `origin`, the position in `forward` that it stems from, and may have these flags:
        `backward`; `is_seed`; `late`, for work on a finished gradient of a weight; and, where the target is
        no operator, `repeatable` and `draws`. A result with `holds_operands` keeps the operands and the other
        results of its call alive, so it must not outlive them.
        """


@dataclass(frozen=True)
class PureCall:
    """A call as data flow, as in `TrainingStep`, but a batch norm still updates its own statistics."""

    forward: fx.Graph
    epilogue: fx.Graph
    obstacle: str | None


@dataclass(frozen=True)
class TrainingStep:
    forward: fx.Graph
    """The call with no write into any tensor. Its results share no memory with each other or the inputs.
    Gradients stop only at `detach`, and `meta["needs_gradient"]` marks the nodes that they reach."""
    epilogue: fx.Graph
    """From the inputs and those results to the call's outputs. It makes the call's writes into its inputs."""
    written: Sequence[int]
    """The inputs that the call writes into."""
    differentiable: Sequence[int]
    """The results that require a gradient."""
    seeds: Sequence[int]
    """Those that a backward pass most likely starts from: all but the ones that only lead to a scalar."""
    inner: Sequence[int]
    """The call's outputs from which others are computed."""
    is_linear: bool
    """No hook or custom `Function` could make its gradients anything but proportional to the seeds'."""
    obstacle: str | None
    """Why `forward` does not do quite what the call does, so that it can be priced but must not run."""
    differentiate: Differentiate
    eager: GraphFacts
    """Of the joint graph of what autograd itself does."""
    saved_bytes: int
    """What autograd holds between the two passes, besides the results."""
    gradient_bytes: int
    """The gradients that are new: those that are added to an existing `.grad` are not."""
    backward_bytes: int
    """The most that the backward pass holds besides those: activations' gradients, and temporaries."""
