"""Answers `bool(tensor)` and `.item()` by computing the few operators behind them.

The model's Python then takes a branch, so each answer is kept as a guard on later calls.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from snugfit.internal.calls import plain_dispatch
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import instances, substitute
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing._record.nodes import RecordInfo

# Enough for the checks that models make on masks and positions; far too little for a layer's activations.
_MOST_NODES, _FLAT_BYTES, _BYTES_PER_POSITION = 200, 1 << 18, 96
_ALLOCATION_BYTES = 512
_IS_BELOW = {torch.ops.aten.lt.Scalar: True, torch.ops.aten.ge.Scalar: False}


@dataclass(frozen=True)
class Question:
    """`function(*args)`, where `args` holds nodes, all of which `steps` computes from `leaves`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    leaves: Sequence[fx.Node]
    steps: Sequence[fx.Node]
    operands: Sequence[tuple[Any, Any]]
    """Of each step. A node forgets its own when it is erased, as those inside a custom `Function` are."""

    def ask(self, inputs: Mapping[fx.Node, torch.Tensor]) -> Any:
        values: dict[fx.Node, Any] = {leaf: inputs[leaf] for leaf in self.leaves}
        with plain_dispatch():
            for node, operands in zip(self.steps, self.operands, strict=True):
                args, kwargs = substitute(in_numbers(operands), fx.Node, values.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            return self.function(*substitute(in_numbers(self.args), fx.Node, values.__getitem__))

    @property
    def peak_bytes(self) -> int:
        """Every step's result, and every input as int64, which summing a mask makes of it."""
        made = (m.nbytes for node in self.steps if RecordInfo(node).allocates for m in _metadata(node))
        widest = max(
            (m.numel * 8 for node in (*self.leaves, *self.steps) for m in _metadata(node)), default=0
        )
        return sum(size + _ALLOCATION_BYTES for size in made) + (widest if self.steps else 0)

    def can_ask(self, inputs: Iterable[fx.Node], values: Mapping[fx.Node, torch.Tensor]) -> bool:
        return self.is_cheap(inputs) and values.keys() >= {*self.leaves}

    def is_cheap(self, inputs: Iterable[fx.Node]) -> bool:
        """Beside how many tokens, pixels or rows the largest of the call's `inputs` has."""
        own = (each for node in inputs if NodeInfo(node).state is None for each in _metadata(node))
        shapes = (each.shape[:-1] if each.dtype.is_floating_point else each.shape for each in own)
        positions = max(map(math.prod, shapes), default=0)
        return self.peak_bytes <= _FLAT_BYTES + _BYTES_PER_POSITION * positions


def question_about(
    function: Callable[..., Any], args: Sequence[Any], limited: bool = True
) -> Question | None:
    """None where computing the answer early would change something, or take too many steps."""
    found: set[fx.Node] = set()
    waiting = list(instances(args, fx.Node))
    while waiting:
        node = waiting.pop()
        if node in found:
            continue
        found.add(node)
        writes = RecordInfo(node).storage_writes
        if RecordInfo(node).unrepeatable or (writes and node.op == "placeholder"):
            return None
        if limited and len(found) > _MOST_NODES:
            return None
        waiting += [*node.all_input_nodes, *writes]
    nodes = sorted(found)
    leaves = [node for node in nodes if node.op == "placeholder"]
    steps = [node for node in nodes if node.op != "placeholder"]
    return Question(function, tuple(args), leaves, steps, [(node.args, node.kwargs) for node in steps])


def foregone(args: Sequence[Any]) -> torch.Tensor | None:
    """The value of `torch.rand(()) < p` where no draw can change it, as in layer drop that is set to 0."""
    test: Any = args[0] if len(args) == 1 else None
    if not isinstance(test, fx.Node) or test.target not in _IS_BELOW or NodeInfo(test).tensor_meta.numel != 1:
        return None
    draw, bound = test.args[:2]
    if not isinstance(draw, fx.Node) or draw.target is not torch.ops.aten.rand.default:
        return None
    if not isinstance(bound, int | float) or not (bound <= 0 or bound >= 1):
        return None
    if RecordInfo(draw).storage_writes or RecordInfo(test).storage_writes:
        return None
    return torch.full(NodeInfo(test).tensor_meta.shape, (bound >= 1) == _IS_BELOW[test.target], device="cpu")


def same_answer(a: Any, b: Any) -> bool:
    return repr(a) == repr(b)


def _metadata(node: fx.Node) -> list[TensorMetadata]:
    return list(instances(in_numbers(NodeInfo(node).tensor_meta), TensorMetadata))
