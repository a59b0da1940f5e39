"""The fields that a node has only while its graph is recorded."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing._record.functions import BackwardCall


class ContextTensor(NamedTuple):
    """A tensor of a custom `Function`'s context."""

    name: str
    """That of its node."""
    value: TensorMetadata
    requires_grad: bool


class Pending(NamedTuple):
    """The backward of a custom `Function`, not yet traced."""

    shared: tuple[BackwardCall, Sequence[ContextTensor]]
    """With the weights as operands, so that repeated layers can share a trace."""
    own: tuple[BackwardCall, Sequence[ContextTensor]]
    """With the weights themselves, for a backward that also reaches them in another way."""
    weights: Set[int]
    """Their ids."""
    differentiable: Mapping[int, int]
    """From the place of each result that gets a gradient, to its number among the tensors."""
    is_plain: bool
    """The forward is operators that draw nothing, and what it saves is no more than values."""


class RecordInfo(NodeInfo):
    pending: Pending | None = None
    storage_writes: Sequence[fx.Node] = ()
    """The nodes that have written into its storage so far. Its views share the list."""
    allocates: bool = False
    unrepeatable: bool = False
    """Its value cannot be computed ahead of the call, to answer a branch."""
