"""What an operator does besides returning a result."""

import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from snugfit._graph.nodes import NodeInfo
from snugfit._operators.values import named_arguments
from snugfit._ranks.collectives import is_collective, is_ordered
from snugfit._sizes.late import LEARNING

aten = torch.ops.aten

# These update their running statistics when the flag is set, which their schemas do not say.
_UPDATES_STATISTICS = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten.cudnn_batch_norm.default: "training",
    aten.miopen_batch_norm.default: "training",
    aten.instance_norm.default: "use_input_stats",
}
# Tagged as random, but they draw only when this argument is not zero.
_IS_RANDOM_IF = {
    aten.scaled_dot_product_attention.default: "dropout_p",
    aten._scaled_dot_product_flash_attention_for_cpu.default: "dropout_p",
    aten.dropout.default: "train",
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), "dropout"),
}

_LIKE = ("rand", "randn", "randint", "zeros", "ones", "full", "empty")
_NEW = ("zeros", "ones", "full", "empty", "empty_strided")
NO_GRADIENT = {
    getattr(aten, name).default
    for name in ("detach", *(f"{each}_like" for each in _LIKE), *(f"new_{each}" for each in _NEW))
} | {
    getattr(packet, ends)
    for packet in (aten.linspace, aten.logspace)
    for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
}
"""Their results do not require a gradient, whatever their inputs do."""


def is_operator(target: object) -> bool:
    return hasattr(target, "_schema")


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that the call writes into."""
    names = _written_names(op)
    if not names and op not in _UPDATES_STATISTICS:
        return []
    named = named_arguments(op, args, kwargs)
    if not names and named[_UPDATES_STATISTICS[op]]:
        names = ("running_mean", "running_var")
    return [named[name] for name in names if named[name] is not None]


def is_random(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if op in _IS_RANDOM_IF:
        return bool(named_arguments(op, args, kwargs)[_IS_RANDOM_IF[op]])
    return _is_seeded(op)


def is_differentiable(graph: fx.Graph) -> bool:
    return any(NodeInfo(node).requires_grad for node in graph.nodes if node.op == "call_function")


def is_foreign(op: Any) -> bool:
    """An operator from another library: its workspace and side effects are not known."""
    return op.namespace not in ("aten", "prims", "snugfit")


def sibling(op: Any, name: str, without: str = "") -> Any:
    """The overload of the operator `name` that takes the arguments of `op`, but for one; or None."""
    packet = getattr(aten, name, None) if op.namespace == "aten" else None

    def signature(each: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in each._schema.arguments]

    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    wanted = [each for each in signature(op) if each[0] != without]
    return next((each for each in overloads if signature(each) == wanted), None)


def has_effect(node: fx.Node) -> bool:
    """A random operator advances its generator, one with no result asserts, and ranks wait for an
    ordered collective."""
    op: Any = node.target
    if not is_operator(op):
        return op is not operator.getitem and (not NodeInfo(node).repeatable or NodeInfo(node).draws)
    if (
        (is_foreign(op) and not (NodeInfo(node).repeatable or is_collective(op)))
        or is_random(op, node.args, node.kwargs)
        or not op._schema.returns
        or op in LEARNING
        or is_ordered(op)
    ):
        return True
    return bool(written_arguments(op, node.args, node.kwargs))


def prune(graph: fx.Graph) -> bool:
    count = len(graph.nodes)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not has_effect(node):
            graph.erase_node(node)
    return len(graph.nodes) != count


@cache
def _is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _written_names(op: Any) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)
