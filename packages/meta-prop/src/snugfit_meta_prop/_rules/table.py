"""The table that the rules are filed in, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.values import positional
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._operators import entry

aten = torch.ops.aten

Apply = Callable[[Emit, dict[str, Any], Part], Any]
RULES: dict[Any, Callable[[OpCall, TensorMetadata], Iterable[Axis]]] = {}
rule = partial(entry, RULES)


def again(emit: Emit, op: Any, named: dict[str, Any], **changes: Any) -> Any:
    """Calls `op` with some of its arguments changed."""
    args, kwargs = positional(op, {**named, **changes})
    return emit(op, *args, **kwargs)


def resizing(op: Any, name: str, sizes: Sequence[int], dim: int, factor: int = 1) -> Apply:
    """For an operator whose argument `name` lists sizes, of which that at `dim` follows the piece."""

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        local = [*sizes[:dim], (part.stop - part.start) * factor, *sizes[dim + 1 :]]
        return again(emit, op, named, **{name: local})

    return apply


def broadcast(tensor: TensorMetadata, from_end: int) -> Along | None:
    """The dimension that lines up with the one `from_end` (negative), unless it is broadcast."""
    dim = tensor.ndim + from_end
    return Along(dim) if dim >= 0 and tensor.shape[dim] != 1 else None


def pointwise(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        yield Axis(size, [broadcast(tensor, dim - output.ndim) for tensor in call.inputs], Along(dim))


def first_input(call: OpCall, output: TensorMetadata, dims: Iterable[int]) -> Iterator[Axis]:
    """Axes that the first input shares with the output. Other inputs, such as weights, stay whole."""
    for dim in dims:
        yield Axis(output.shape[dim], [Along(dim), *[None] * (len(call.inputs) - 1)], Along(dim))


def dims_of(value: int | Sequence[int] | None, ndim: int) -> list[int]:
    """A `dim` argument as non-negative numbers. None and [] mean all."""
    dims = [value] if isinstance(value, int) else value or range(ndim)
    return sorted(dim % ndim for dim in dims) if ndim else []
