"""Adds operators to a graph while keeping track of their values."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from snugfit._graph.facts import node_name
from snugfit._graph.infer import Inferred, infer
from snugfit._graph.values import OpCall, TensorMetadata, instances, substitute

aten = torch.ops.aten
PROVENANCE = ("module", "source")


class Emitter:
    """Calling it adds an operator at the end of `graph`. `meta` is put on each new node.

    An operator with several results gives a tuple of nodes, with None for a result that it leaves out.
    """

    def __init__(self, graph: fx.Graph, meta: Mapping[str, Any] | None = None) -> None:
        self.graph, self.meta = graph, dict(meta or {})

    def value(self, node: fx.Node) -> TensorMetadata:
        value: TensorMetadata = node.meta["tensor_meta"]
        return value

    def one(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds an operator that has a single result."""
        node: fx.Node = self(op, *args, **kwargs)
        return node

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        output = infer(OpCall(op, *substitute((args, kwargs), fx.Node, self.value))).output
        node = self.add(op, args, kwargs, op.overloadpacket.__name__.strip("_"), output)
        several = not isinstance(output, TensorMetadata) and any(instances(output, TensorMetadata))
        return self.items(node, output) if several else node

    def items(self, node: fx.Node, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            self.add(operator.getitem, (node, at), {}, "item", each)
            if isinstance(each, TensorMetadata)
            else each
            for at, each in enumerate(values)
        )

    def add(self, target: Any, args: Any, kwargs: Any, name: str, value: Any) -> fx.Node:
        label = node_name(self.meta.get("module", ""), name)
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, label)
        node.meta.update(self.meta, tensor_meta=value)
        return node

    def reshape(self, node: fx.Node, shape: Sequence[int]) -> fx.Node:
        same = self.value(node).shape == tuple(shape)
        return node if same else self.one(aten.reshape.default, node, list(shape))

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


def provenance(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in PROVENANCE if key in node.meta}


def if_known(call: OpCall) -> Inferred | None:
    """For a call that a rewrite would like to make. The in-place and the pure form of an operator are
    separate kernels, so one may refuse what the other takes."""
    try:
        return infer(call)
    except (RuntimeError, TypeError, ValueError):
        return None
