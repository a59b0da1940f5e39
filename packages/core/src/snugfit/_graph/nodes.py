"""The typed fields of a graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import fx

from snugfit._operators.lazy_views import NOT_LAZY, LazyBits
from snugfit._operators.values import TensorMetadata


@dataclass(frozen=True, slots=True)
class Cost:
    """The price of one call."""

    flops: int = 0
    temporary_bytes: int = 0
    """What the kernel holds at its peak, beyond its inputs and outputs."""
    seconds: float = 0.0
    doubtful_bytes: int = 0
    """How many of `temporary_bytes` the kernel may do without, where that is an upper bound."""
    is_guess: bool = False
    """`temporary_bytes` is not even known to be an upper bound, so a plan with this call is unverified."""
    is_uneven: bool = False
    """A call with shorter tensors may take more, as where a library chooses its kernel by their sizes."""
    is_monotonic: bool = False
    """No such call takes more. Unless a plugin says so, its operator is taken to be uneven."""


class Outcome(NamedTuple):
    """The new tensors of a call that is no operator, and a cost whose temporaries include them."""

    results: Sequence[TensorMetadata]
    cost: Cost


class Adjoint(NamedTuple):
    """The backward pass of a custom `Function`, as operators."""

    graph: fx.Graph
    operands: Sequence[str | int]
    """For each placeholder: the name of a node of the forward or around it, or the number of the result whose
    cotangent it is."""
    gradients: Sequence[int | None]
    """For each of the `Function`'s tensors: the output of `graph` that is its gradient."""


@dataclass(frozen=True, eq=False)
class Backward:
    adjoints: Sequence[Adjoint]
    """The first takes every cotangent. If there are no others, it takes zeros for those that are absent."""
    is_pure: bool = True
    """They do all that the user's code does. Otherwise they only tell what it costs."""
    is_current: Callable[[], bool] | None = None
    """Whether the Python state that they were traced in still holds. None if they read no such state."""
    only_moves: bool = False
    """The `Function` gives its one tensor as it lies over other ranks, much as a view would."""


@dataclass(frozen=True)
class CustomFunction:
    """A call of a custom `autograd.Function`."""

    apply: Any
    """Makes the call, given its tensors."""
    body: fx.Graph
    """Its forward. A placeholder's target is the name of the outer node that it stands for."""
    saved: Collection[str]
    """The names of the nodes of `body` that it saves for its backward."""
    key: Hashable
    """Equal for the same call in different traces."""
    differentiable: Collection[int]
    """The numbers of the results that get a gradient."""
    dirty: Collection[int]
    """Those of its tensors that it says it writes into. Autograd does not see a write into another."""
    backward: Backward | None = None


class NodeInfo:
    """`NodeInfo(node).module` reads or writes a field of a node. `NodeInfo()` belongs to no node yet.

    The values lie in `node.meta`, so fx copies them with the node, and plugins can use them there by name.
    A package keeps fields that no other reads in a subclass.
    """

    tensor_meta: Any = None
    """A `TensorMetadata`, a tuple of them, or the Python value of a node that is no tensor."""
    module: str = ""
    source: str | None = None
    """The model's file and line."""
    grad_enabled: bool = True
    requires_grad: bool = False
    lazy_bits: LazyBits = NOT_LAZY

    # Inputs.
    is_input: bool = False
    """In a stand-alone module, inputs are also attributes and items of arguments."""
    state: str | None = None
    """For a tensor of the model's own: its path."""
    is_parameter: bool = False
    is_fetched: bool = False
    """It is an offloaded weight, or a view of one."""
    weight_name: str | None = None
    """What its owner then calls it, whichever path the call took to it."""
    is_leaf: bool = False
    has_gradient: bool = False
    is_made_a_leaf: bool = False
    """It requires a gradient only because the call says so, which whoever runs the graph must do first."""

    # What the model's Python does besides calling operators.
    held_until: str | None = None
    """The name of the node until which a variable keeps this storage alive."""
    checkpoint: Any = None
    """The model's own activation checkpoint that it runs in. It has `is_reentrant`."""
    eager_stores_scores: bool = False
    """An attention that torch's modules run on their fast path, when they are not traced."""
    is_spent: bool = False
    """The call takes a gradient of it and frees what it saved, so no later backward pass can reach it."""
    statement: Literal[
        "function", "launch", "hook", "module hook", "retain_grad", "requires_grad", "grad mode", None
    ] = None
    """What it tells autograd."""
    function: CustomFunction | None = None
    own_backward: Backward | None = None
    """Of a `Function` whose forward is spelled out above. Its operands are positions in the arguments."""
    passes_through: int | None = None
    """Its results are its arguments from this position on."""

    # Nodes whose target is no operator.
    body: fx.Graph | None = None
    """A module's call in a very long graph. It takes the node's arguments, writes into none of them, and
    gives dense tensors of its own. Calls that do the same have the same one."""
    cost: Cost = Cost()
    writes: Sequence[int] = ()
    """The positions of the arguments that it writes into."""
    outcome: Callable[[Any], Outcome] | None = None
    """Given its arguments' values. Any symbols in it have their present values."""
    kind: Hashable = None
    """Equal for calls that cost the same."""
    repeatable: bool = False
    """It can be rematerialised: it has no effect but, if it `draws`, on the RNG state."""
    draws: bool = False
    transfer: Literal["to host", "to device", "collective", "wait", "on host", None] = None
    """It starts a collective, or to copy its last argument, beside the other work. A wait's first argument is
    such a node.
    "on host" only takes as many bytes there as its second argument says. They are held, as what was copied
    to the host is, until the last use of the node, or of a loop's pieces of it."""
    host_share: float = 0
    """If not 0, those bytes are no part of the shared memory: so many times as many are held throughout."""

    # A training step.
    needs_gradient: bool = False
    takes_from_host: bool = False
    """It hands over an offloaded weight's gradient, which need not be on the device for that."""
    in_place: bool = False
    """The model made this call in place."""
    watcher: Callable[[Any], object] | int | None = None
    """On an alias: what registers a hook on it, or the number of the output that retains its gradient."""
    origin: int = 0
    """The position in the forward graph that it stems from."""
    backward: bool = False
    recomputed_share: float = 0
    """In a plan: how much of its time goes on operators that have run before."""
    is_seed: bool = False
    """It is the cotangent of one of the call's results."""
    late: bool = False
    """It works on a weight's finished gradient."""
    is_tape: bool = False
    """It stands for what autograd holds for a call that runs under it, and is no real tensor."""
    holds_operands: bool = False
    """It keeps the operands and the other results of its call alive, so it must not outlive them."""

    # The output node.
    takes_gradients: bool = False
    """The call takes a derivative itself, whose operators are among the graph's."""
    cached: Sequence[int] = ()
    """The positions of the results that the call stores in its arguments, and that need no gradient."""
    forward_only: bool = False
    """No backward pass is to be analysed."""
    team: Any = None
    """The `Team` of ranks that must agree on a plan for it."""

    def __init__(self, node: fx.Node | None = None) -> None:
        if node is not None:
            self.__dict__ = node.meta

    def update(self, other: NodeInfo) -> None:
        """Takes the fields that `other` has been given."""
        vars(self).update(vars(other))

    def shared(self) -> NodeInfo:
        """A copy, without the fields of any subclass."""
        copy = NodeInfo()
        copy.__dict__ = {name: value for name, value in vars(self).items() if name in vars(NodeInfo)}
        return copy

    def provenance(self) -> NodeInfo:
        """A copy of only the module and the source line."""
        copy = NodeInfo()
        copy.module, copy.source = self.module, self.source
        return copy


def place_of(node: fx.Node) -> str:
    """Where in the user's model a node comes from."""
    module, source = NodeInfo(node).module, NodeInfo(node).source
    return f"in {module or 'the top level'}" + (f" ({source})" if source else "")


def node_name(module_path: str, operation: str) -> str:
    """The end of the module's path and the operation, as in `attention_q_linear`."""
    parts = module_path.split(".")
    kept = 2
    while kept < len(parts) and parts[-kept].isdigit():
        kept += 1
    name = "_".join([*parts[-kept:], operation.strip("_")]).lstrip("_")
    return f"layer_{name}" if name[0].isdigit() else name


def takes_gradients(graph: fx.Graph) -> bool:
    return NodeInfo(graph.output_node()).takes_gradients


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """fx calls a node's target by its name, and cannot spell a class or a closure among its arguments."""

    def target(*args: Any) -> Any:
        return function(*args)

    target.__name__ = target.__qualname__ = name
    return target
