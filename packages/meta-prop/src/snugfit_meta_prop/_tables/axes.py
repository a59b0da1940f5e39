"""The table that the rules are filed in, and the helpers that they share."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit.internal.operators import Emit, infer, instances, positional
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._tables.operators import entry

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


Labels = Sequence[Hashable]


def labelled(
    call: OpCall, inputs: Sequence[Labels], result: Labels, output: TensorMetadata, apply: Apply | None = None
) -> Iterator[Axis]:
    """An independent axis for each label of the result."""
    for dim, label in enumerate(result):
        yield Axis(output.shape[dim], label_places(call, inputs, label), Along(dim), apply)


def label_places(call: OpCall, inputs: Sequence[Labels], label: Hashable) -> list[Along | None]:
    return [
        Along(labels.index(label)) if label in labels and tensor.shape[labels.index(label)] != 1 else None
        for tensor, labels in zip(call.inputs, inputs, strict=True)
    ]


def add_into(emit: Emit, state: Sequence[Any], pieces: Sequence[Any]) -> None:
    for total, piece in zip(state, pieces, strict=True):
        emit(aten.add_.Tensor, total, piece)


def batch_labels(count: int) -> list[Hashable]:
    """Labels for batch dimensions, which line up from the right."""
    return list(range(-count, 0))


def places(call: OpCall, **found: Along | None) -> list[Along | None]:
    """`Axis.inputs`, from the places of arguments by name."""
    return [found.get(name) for name, value in call.named().items() if isinstance(value, TensorMetadata)]


def summed(
    call: OpCall,
    size: int,
    inputs: Sequence[Along | None],
    piece: Apply | None = None,
    halo: tuple[int, int] | None = None,
) -> Axis:
    """An axis along which each result is the sum of the pieces' results, kept in float32 or wider."""
    whole = infer(call).output
    several = not isinstance(whole, TensorMetadata)
    outputs = list(instances(whole, TensorMetadata))

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        result = again(emit, call.op, named) if piece is None else piece(emit, named, part)
        return (
            tuple(result[at] for at, each in enumerate(whole) if each is not None) if several else (result,)
        )

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        results = iter(
            total if each.dtype == wide.dtype else emit(aten._to_copy.default, total, dtype=each.dtype)
            for total, each, (wide, _) in zip(state, outputs, totals, strict=True)
        )
        return tuple(each and next(results) for each in whole) if several else next(results)

    totals = [(each._replace(dtype=torch.promote_types(each.dtype, torch.float32)), 0.0) for each in outputs]
    return Axis(size, inputs, None, apply, Reduction(totals, add_into, finish), halo)


def counting(op: Any, name: str) -> Apply:
    """For an operator whose argument `name`, such as its number of groups, is the length of the piece."""
    return lambda emit, named, part: again(emit, op, named, **{name: part.stop - part.start})


def merge_moments(emit: Emit, state: Sequence[Any], piece: Sequence[Any]) -> None:
    """Chan's update of a count, a sum of squared deviations and a mean, which never subtracts large sums."""
    (count, squares, mean), (added, variance, new_mean) = state, piece
    emit(aten.add_.Tensor, count, added)
    shift = emit(aten.sub.Tensor, new_mean, mean)
    emit(aten.addcmul_.default, mean, shift, emit(aten.div.Tensor, added, count))
    spread = emit(aten.addcmul.default, variance, shift, emit(aten.sub.Tensor, new_mean, mean))
    emit(aten.addcmul_.default, squares, spread, added)


def other_dims(dims: int | Sequence[int] | None, ndim: int) -> list[int]:
    return sorted(set(range(ndim)) - set(dims_of(dims, ndim)))
