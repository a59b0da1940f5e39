"""Adds nodes to a graph while keeping track of their values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snugfit._graph.facts import node_name
from snugfit._graph.infer import infer
from snugfit._graph.values import TensorMetadata, substitute
from snugfit.plugin import GraphFacts, OpCall

aten = torch.ops.aten
PROVENANCE = ("module", "source")


def value_of(node: Any, facts: GraphFacts) -> Any:
    return facts.nodes[node].value if node in facts.nodes else node.meta["tensor_meta"]


def operator_of(node: fx.Node) -> Any:
    """fx types a target as a function or a name; an operator also has a schema and tags."""
    return node.target


def written_storages(facts: GraphFacts) -> set[fx.Node]:
    return {storage for node in facts.nodes.values() for storage in node.writes}


def label(origin: fx.Node, operation: str) -> str:
    return node_name(origin.meta.get("module", ""), operation)


class Editor:
    """Calling it adds an operator before `anchor`, as if from the same line of the model."""

    def __init__(self, anchor: fx.Node, facts: GraphFacts) -> None:
        self._anchor, self._facts = anchor, facts

    def value(self, node: fx.Node) -> TensorMetadata:
        value: TensorMetadata = value_of(node, self._facts)
        return value

    def one(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds an operator that has a single result."""
        node: fx.Node = self(op, *args, **kwargs)
        return node

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        output = infer(OpCall(op, *substitute((args, kwargs), fx.Node, self.value))).output
        node = self._add(op, args, kwargs, op.overloadpacket.__name__.strip("_"), output)
        if isinstance(output, TensorMetadata):
            return node
        return tuple(
            self._add(operator.getitem, (node, at), {}, "item", each) for at, each in enumerate(output)
        )

    def _add(self, target: Any, args: Any, kwargs: Any, name: str, value: Any) -> fx.Node:
        anchor = self._anchor
        with anchor.graph.inserting_before(anchor):
            node = anchor.graph.create_node("call_function", target, args, kwargs, label(anchor, name))
        node.meta.update(
            {key: anchor.meta[key] for key in PROVENANCE if key in anchor.meta}, tensor_meta=value
        )
        return node

    def reshape(self, node: fx.Node, shape: Sequence[int]) -> fx.Node:
        return (
            node
            if self.value(node).shape == tuple(shape)
            else self.one(aten.reshape.default, node, list(shape))
        )

    def permute(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        return node if list(order) == sorted(order) else self.one(aten.permute.default, node, list(order))

    def transpose(self, node: fx.Node) -> fx.Node:
        ndim = self.value(node).ndim
        return self.permute(node, [*range(ndim - 2), ndim - 1, ndim - 2])

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if self.value(node).dtype == dtype else self.one(aten._to_copy.default, node, dtype=dtype)

    def copy(self, node: fx.Node, order: Sequence[int] | None = None) -> fx.Node:
        """A dense copy, whose dimensions lie in memory in `order`."""
        order = list(range(self.value(node).ndim) if order is None else order)
        dense = self(aten.clone.default, self.permute(node, order), memory_format=torch.contiguous_format)
        return self.permute(dense, [order.index(dim) for dim in range(len(order))])
