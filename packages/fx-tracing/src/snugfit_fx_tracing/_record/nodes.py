"""The fields that a node has only while its graph is recorded."""

from collections.abc import Sequence

from torch import fx

from snugfit.internal.graphs import NodeInfo


class RecordInfo(NodeInfo):
    storage_writes: Sequence[fx.Node] = ()
    """The nodes that have written into its storage so far. Its views share the list."""
    allocates: bool = False
    unrepeatable: bool = False
    """Its value cannot be computed ahead of the call, to answer a branch."""
