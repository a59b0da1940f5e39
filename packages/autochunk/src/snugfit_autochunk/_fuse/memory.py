"""Which of a graph's tensors may share memory, and which start at the same address."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import freeze, operators, substitute
from snugfit.internal.sizes import Size
from snugfit_autochunk._search.program import Program

KEEPS_START = set(operators("reshape.default permute.default expand.default"))
GIVEN = "given"
"""The storage of all the plan's own inputs, which may overlap in any way."""


class StorageOrigin(NamedTuple):
    storage: Hashable
    start: Hashable
    is_fetched: bool = False
    """It is an offloaded weight."""


class StorageOrigins:
    def __init__(self, program: Program, outer: Mapping[str, StorageOrigin]) -> None:
        """`outer` has the inputs of a loop's body, by name."""
        self._program, self._outer, self._found = program, outer, dict[fx.Node, StorageOrigin]()

    def base(self, node: fx.Node) -> fx.Node:
        """What it is a view of, as long as the first element stays the same."""
        while node.target in KEEPS_START and self._program.is_derived(node):
            node = node.all_input_nodes[0]
        return node

    def origin(self, node: Any) -> StorageOrigin:
        if node not in self._found:
            self._found[node] = self._origin(node)
        return self._found[node]

    def _origin(self, node: fx.Node) -> StorageOrigin:
        if node.op == "placeholder":
            return self._outer.get(node.name) or StorageOrigin(GIVEN, node, NodeInfo(node).is_fetched)
        if (base := self.base(node)) is not node:
            return self.origin(base)
        storage = self._program.facts.nodes[node].storage
        whole = StorageOrigin(node, node) if storage is node else self.origin(storage)
        if not self._program.is_derived(node):
            return whole._replace(start=node)
        arguments = substitute(node.args, (fx.Node, Size), self._start)
        return whole._replace(start=(node.target, freeze(arguments)))

    def _start(self, argument: Any) -> Hashable:
        """Two symbols with one value are still two."""
        return self.origin(argument).start if isinstance(argument, fx.Node) else repr(argument)
