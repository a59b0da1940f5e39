"""What analysis knows about a graph, and what fitting makes of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from snugfit._graph.lazy_views import NOT_LAZY, LazyBits
from snugfit._graph.steps import PureCall, TrainingStep, give_results
from snugfit._graph.values import OpCall

NEAR_MINIMUM = 1.02
"""The budget "min" allows a peak of this many times the smallest."""


@dataclass(frozen=True, slots=True)
class Cost:
    """The price of one call. A node whose target is no operator may carry its own in `meta["cost"]`."""

    flops: int = 0
    temporary_bytes: int = 0
    """What the kernel holds at its peak, beyond its inputs and outputs."""
    seconds: float = 0.0
    doubtful_bytes: int = 0
    """How many of `temporary_bytes` the kernel may do without, where that is an upper bound."""
    is_guess: bool = False
    """`temporary_bytes` is not even known to be an upper bound, so a plan with this call is unverified."""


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
    purified: Callable[[], PureCall] | None = None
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


@dataclass(frozen=True)
class LoopSummary:
    """One loop of a plan, for its table."""

    module: str
    extent: int
    chunk: int
    peak_bytes: int
    seconds: float
    start_seconds: float | None = None
    """Where it lies on the plan's `timeline`."""


@dataclass(frozen=True)
class FittedGraph:
    """A graph with the inputs, outputs and results of the one given, and a lower peak."""

    module: fx.GraphModule
    peak_bytes: int
    seconds: float
    loops: Sequence[LoopSummary] = ()
    structure: object = None
    """Whatever lets the provider fit a similar graph with no search. It must hold no tensor."""
    notes: Sequence[str] = ()
    """Sentences for the plan's table."""
    listing: str | None = None
    """The Python that runs, where `module.code` only calls it."""
    timeline: Sequence[tuple[float, int]] = ()
    """For the picture: the seconds and the peak bytes of each step, in order. The highest is `peak_bytes`."""
    forward_seconds: float | None = None
    """In a training step: where on `timeline` the call returns."""
    unknown: Sequence[fx.Node] = ()
    """Calls whose workspace is not in `peak_bytes`. A rewrite may have put one in."""


def timed(facts: GraphFacts) -> list[tuple[float, int]]:
    """The seconds and the peak of each node."""
    return list(zip((known.cost.seconds for known in facts.nodes.values()), facts.timeline, strict=True))


def forward_seconds(facts: GraphFacts) -> float | None:
    """When a joint graph hands its results to the caller; None for any other graph."""
    seconds = 0.0
    for node, known in facts.nodes.items():
        if node.target is give_results:
            return seconds
        seconds += known.cost.seconds
    return None


def place_of(node: fx.Node) -> str:
    """Where in the user's model a node comes from."""
    module, source = node.meta.get("module"), node.meta.get("source")
    return f"in {module or 'the top level'}" + (f" ({source})" if source else "")


def node_name(module_path: str, operation: str) -> str:
    """The end of the module's path and the operation, as in `attention_q_linear`."""
    parts = module_path.split(".")
    kept = 2
    while kept < len(parts) and parts[-kept].isdigit():
        kept += 1
    name = "_".join([*parts[-kept:], operation.strip("_")]).lstrip("_")
    return f"layer_{name}" if name[0].isdigit() else name


def describe_tensor(node: fx.Node, facts: NodeFacts) -> str:
    shape = getattr(facts.value, "shape", None)
    if shape is None:
        return node.name
    dtype = str(facts.value.dtype).removeprefix("torch.")
    return f"{node.name} {dtype}[{', '.join(map(str, shape))}]"
