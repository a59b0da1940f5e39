"""Adds operators to a graph while keeping track of their values."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snugfit._graph.effects import is_random, sibling
from snugfit._graph.facts import GraphFacts
from snugfit._graph.infer import Inferred, infer
from snugfit._graph.nodes import NodeInfo, node_name
from snugfit._operators.values import OpCall, TensorMetadata, instances, substitute

aten = torch.ops.aten


class Emitter:
    """Calling it adds an operator at the end of `graph`. `stamp`'s fields are put on each new node.

    An operator with several results gives a tuple of nodes, with None for a result that it leaves out.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.stamp = graph, NodeInfo()

    def value(self, node: fx.Node) -> TensorMetadata:
        value: TensorMetadata = NodeInfo(node).tensor_meta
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
        label = node_name(self.stamp.module, name)
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, label)
        (info := NodeInfo(node)).update(self.stamp)
        info.tensor_meta = value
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


def if_known(call: OpCall) -> Inferred | None:
    """For a call that a rewrite would like to make. The in-place and the pure form of an operator are
    separate kernels, so one may refuse what the other takes."""
    try:
        return infer(call)
    except (RuntimeError, TypeError, ValueError):
        return None


def value_of(node: Any, facts: GraphFacts) -> Any:
    return facts.nodes[node].value if node in facts.nodes else NodeInfo(node).tensor_meta


class Editor(Emitter):
    """Calling it adds an operator before `anchor`, as if from the same line of the model."""

    def __init__(self, anchor: fx.Node, facts: GraphFacts) -> None:
        super().__init__(anchor.graph)
        self._anchor, self._facts, info = anchor, facts, NodeInfo(anchor)
        self.stamp = stamp = info.provenance()
        stamp.origin, stamp.backward, stamp.late = info.origin, info.backward, info.late

    def value(self, node: fx.Node) -> TensorMetadata:
        value: TensorMetadata = value_of(node, self._facts)
        return value

    def add(self, target: Any, args: Any, kwargs: Any, name: str, value: Any) -> fx.Node:
        with self.graph.inserting_before(self._anchor):
            return super().add(target, args, kwargs, name, value)


def out_of_place(call: OpCall) -> tuple[Any, TensorMetadata] | None:
    """The operator that returns what this call writes into its first argument, and that result."""
    op, name = call.op, call.op.overloadpacket.__name__
    if not name.endswith("_") or torch.Tag.inplace_view in op.tags or is_random(op, call.args, call.kwargs):
        return None
    pure = aten.zeros_like.default if op is aten.zero_.default else sibling(op, name[:-1])
    found = None if pure is None else if_known(OpCall(pure, call.args, call.kwargs))
    if found is None or found.aliases != (None,) or found.output.shape != call.inputs[0].shape:
        return None
    return pure, found.output


def without_out(call: OpCall) -> OpCall | None:
    """The call that returns what this one writes into its `out`."""
    op, out = call.op, call.kwargs.get("out")
    pure = sibling(op, op.overloadpacket.__name__, without="out") if isinstance(out, TensorMetadata) else None
    if pure is None:
        return None
    made = OpCall(pure, call.args, {name: each for name, each in call.kwargs.items() if name != "out"})
    found = if_known(made)
    return made if found and found.aliases == (None,) and found.output[::2] == out[::2] else None  # type: ignore[index]


def as_copied(emit: Emitter, source: Any, target: TensorMetadata) -> fx.Node | None:
    """A view of what `target.copy_(source)` writes. `aten.copy` would clone all the storage of a view."""
    given = emit.value(source) if isinstance(source, fx.Node) else None
    if given is None or given.device != target.device or given.ndim > target.ndim:
        return None
    return emit.one(aten.expand.default, emit.cast(source, target.dtype), list(target.shape))
