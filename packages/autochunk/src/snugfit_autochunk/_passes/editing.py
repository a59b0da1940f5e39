"""What the rewrites share."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from snugfit._graph.emitter import Emitter, provenance
from snugfit._graph.facts import node_name
from snugfit._graph.values import TensorMetadata
from snugfit.plugin import GraphFacts

aten = torch.ops.aten
# Where a node stands in a joint graph.
_PLACE = ("origin", "backward", "late")


def value_of(node: Any, facts: GraphFacts) -> Any:
    return facts.nodes[node].value if node in facts.nodes else node.meta["tensor_meta"]


def operator_of(node: fx.Node) -> Any:
    """fx types a target as a function or a name; an operator also has a schema and tags."""
    return node.target


def written_storages(facts: GraphFacts) -> set[fx.Node]:
    return {storage for node in facts.nodes.values() for storage in node.writes}


def label(origin: fx.Node, operation: str) -> str:
    return node_name(origin.meta.get("module", ""), operation)


class Editor(Emitter):
    """Calling it adds an operator before `anchor`, as if from the same line of the model."""

    def __init__(self, anchor: fx.Node, facts: GraphFacts) -> None:
        super().__init__(
            anchor.graph, provenance(anchor) | {k: anchor.meta[k] for k in _PLACE if k in anchor.meta}
        )
        self._anchor, self._facts = anchor, facts

    def value(self, node: fx.Node) -> TensorMetadata:
        value: TensorMetadata = value_of(node, self._facts)
        return value

    def add(self, target: Any, args: Any, kwargs: Any, name: str, value: Any) -> fx.Node:
        with self.graph.inserting_before(self._anchor):
            return super().add(target, args, kwargs, name, value)
