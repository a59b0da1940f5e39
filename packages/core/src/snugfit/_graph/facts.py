"""What analysis knows about a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from snugfit._graph.nodes import Cost
from snugfit._graph.steps import give_gradient
from snugfit._operators.lazy_views import NOT_LAZY, LazyBits
from snugfit._operators.values import OpCall


@dataclass(frozen=True, slots=True)
class NodeFacts:
    value: Any
    """A `TensorMetadata`, a tuple of them, or the Python value of a node that is no tensor."""
    call: OpCall | None
    storage: fx.Node
    """The node that allocated this value's memory: itself, unless the value is a view."""
    allocated_bytes: int
    writes: tuple[fx.Node, ...]
    """The storages that the node writes into."""
    cost: Cost
    lazy_bits: LazyBits = NOT_LAZY
    """Whether the value is a conjugate view, and whether a negative one. A kernel reads a copy of either."""


@dataclass(frozen=True)
class GraphFacts:
    """Bytes are those that the graph allocates on `device`, as that device's allocator counts them."""

    device: torch.device
    nodes: Mapping[fx.Node, NodeFacts]
    timeline: Sequence[int]
    """The peak while each node runs, in graph order."""
    at_peak: Sequence[fx.Node]
    """The node that runs at the peak, then the other storages alive at that moment, largest first."""
    unknown: Sequence[fx.Node]
    """The nodes whose temporaries are not known."""
    price: Callable[[OpCall], Cost]
    """The cost of a call that is not in the graph."""
    rounded: Callable[[int], int]
    """The most that the allocator may count for a request of so many bytes."""
    step: TrainingStep | None = None
    """For a graph that needs gradients. The last entry of `timeline` is then the whole step's peak."""
    purified: Callable[..., PureCall] | None = None
    doubtful_bytes: int = 0
    """By how much `peak_bytes` may be too high: it has the worst case of libraries' workspaces, of sizes
    that depend on values, and of the allocator's rounding."""

    @property
    def peak_bytes(self) -> int:
        return max(self.timeline, default=0)

    @property
    def least_peak_bytes(self) -> int:
        """The graph may well run as it is in any budget from here up, so none of those is to be refused."""
        return self.peak_bytes - self.doubtful_bytes

    @property
    def flops(self) -> int:
        return sum(facts.cost.flops for facts in self.nodes.values())

    @property
    def seconds(self) -> float:
        return sum(facts.cost.seconds for facts in self.nodes.values())


def describe_tensor(node: fx.Node, facts: NodeFacts) -> str:
    shape = getattr(facts.value, "shape", None)
    if shape is None:
        return node.name
    dtype = str(facts.value.dtype).removeprefix("torch.")
    return f"{node.name} {dtype}[{', '.join(map(str, shape))}]"


class Differentiate(Protocol):
    def __call__(self, forward: fx.Graph, seeds: Sequence[int], *, divided: bool, early: bool) -> fx.Graph:
        """The joint graph of `forward`, or of a rewritten copy of it, given cotangents for results `seeds`.

        It writes into nothing, and returns what stays alive after it. With `divided`, even dropouts can be
        looped over, but they draw otherwise. With `early`, the seed is a scalar whose gradient is taken as 1,
        so the backward pass need not wait for the caller, who must scale what it gives.

        A node's `meta` has `origin`, the position in `forward` that it stems from, and may have the flags
        `backward`, `is_seed`, `late`, `repeatable`, `draws` and `holds_operands`.
        """


@dataclass(frozen=True)
class Spelled:
    """Another form of a pure graph, in which custom `Function`s are operators, forward and backward."""

    forward: fx.Graph
    is_linear: bool
    is_current: Callable[[], bool]
    """Asked as a backward pass begins. If not, the user's own code must run."""


@dataclass(frozen=True)
class PureCall:
    """A call as data flow, as in `TrainingStep`, but a batch norm still updates its own statistics."""

    forward: fx.Graph
    epilogue: fx.Graph
    obstacle: str | None
    spelled: Spelled | None
    call_plainly: Callable[[fx.Node, Any, Any], Any]
    """Runs one node of `forward` on these arguments, under the caller's own autograd."""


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
    spelled: Spelled | None = None
    run_plainly: Callable[[fx.Graph, Sequence[torch.Tensor]], Sequence[torch.Tensor]] | None = None
    """Given `forward` and its inputs, it gives the results under the caller's own autograd."""


def new_gradients(joint: Mapping[fx.Node, NodeFacts]) -> set[fx.Node]:
    """The storages that a joint graph hands over and leaves alive. The others are added to a `.grad`."""
    given = {joint[node.all_input_nodes[0]].storage for node in joint if node.target is give_gradient}
    return given.intersection(joint[node].storage for node in next(reversed(list(joint))).all_input_nodes)
