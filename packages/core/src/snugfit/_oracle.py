"""Checks an axis rule by numbers: split, run, combine, and compare with the whole."""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit._errors import SnugfitError
from snugfit._graph.effects import is_operator
from snugfit._operators.axes import Along, Axis, Part
from snugfit._operators.values import OpCall, TensorMetadata, instances, named_arguments, substitute
from snugfit._registry import absent_note, manager


def check_axis_rules(op: Any, /, *args: Any, **kwargs: Any) -> Sequence[Axis]:
    """Raises AssertionError unless `op(*args, **kwargs)` has a rule, and each of its axes divides rightly.

    `op` is an overload, such as `torch.ops.aten.mm.default`. Give it random, non-zero float64 data: zeros
    hide wrong indexing, and float32 hides small errors. Returns the axes, which may be none.
    """
    if not is_operator(op) or not hasattr(op, "overloadpacket"):
        raise SnugfitError(
            f"check_axis_rules takes one overload of an operator, and got {op!r}. "
            "Pass torch.ops.LIBRARY.NAME.default."
        )
    call = OpCall(op, *substitute((args, kwargs), torch.Tensor, TensorMetadata.of))
    axes: Sequence[Axis] | None = manager().hook.snugfit_axis_rules(call=call)
    if axes is None:
        raise AssertionError(
            f"No plugin has an axis rule for {op}. `snugfit plugins` lists what is loaded.{absent_note()}"
        )
    if not isinstance(axes, Sequence):
        raise AssertionError(f"The rule for {op} must return a list of axes, not a {type(axes).__name__}.")
    expected = _tensors(op(*args, **kwargs))
    for number, axis in enumerate(axes):
        if problem := _malformed(axis, call):
            raise AssertionError(f"axis {number} of {call}: {problem}")
        for chunk in sorted({1, 2, axis.size // 2, axis.size - 1} - {0, -1}):
            try:
                found = _in_pieces(op, args, kwargs, axis, chunk, expected)
                torch.testing.assert_close(found, expected, equal_nan=True)
            except Exception as error:  # A wrong rule more often gives pieces that the operator refuses.
                raise AssertionError(f"axis {number} of {call}, in pieces of {chunk}: {error}") from error
    return axes


def _malformed(axis: Axis, call: OpCall) -> str | None:
    if len(axis.inputs) != len(call.inputs):
        return f"it has places for {len(axis.inputs)} inputs, and the call has {len(call.inputs)} tensors."
    if axis.output is None and axis.reduction is None:
        return "an axis needs an output or a reduction."
    for place, tensor in zip(axis.inputs, call.inputs, strict=True):
        if place is not None and not 0 <= place.dim < tensor.ndim:
            return f"{place} is not in a tensor of shape {tensor.shape}. Dimensions count from 0."
        if place is not None and axis.halo is None:
            # Where a size is too small, the last piece takes the rest, and may be all that is tried.
            steps = -(-tensor.shape[place.dim] // (place.outer * place.inner))
            if steps != axis.size:
                return f"its size is {axis.size}, but {place} of shape {tensor.shape} has {steps} steps."
    return None


def _tensors(result: Any) -> list[torch.Tensor]:
    return list(instances(result, torch.Tensor))


def _emit(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _cut(tensor: torch.Tensor, place: Along, size: int, start: int, stop: int) -> torch.Tensor:
    """A view of steps `start:stop` with `place.dim` unflattened. The last step takes all that is left."""
    tensor = tensor.unflatten(place.dim, (place.outer, -1))
    end = None if stop >= size else stop * place.inner
    return torch.ops.aten.slice.Tensor(tensor, place.dim + 1, start * place.inner, end)  # type: ignore[no-any-return]


def _in_pieces(
    op: Any, args: Any, kwargs: Any, axis: Axis, chunk: int, like: list[torch.Tensor]
) -> list[Any]:
    outputs = [torch.full_like(tensor, 77) for tensor in like]
    totals = axis.reduction.state if axis.reduction else ()
    state = [torch.full(meta.shape, start, dtype=meta.dtype, device=meta.device) for meta, start in totals]
    if axis.reduction and axis.reduction.initial_input is not None:
        state[0].copy_(_tensors((args, kwargs))[axis.reduction.initial_input])
    before, after = axis.halo or (0, 0)
    for start in range(0, axis.size, chunk):
        stop = min(start + chunk, axis.size)
        first, last = max(start - before, 0), min(stop + after, axis.size)
        slab = Part(first, last, start - first, last - stop)
        result = _piece(op, args, kwargs, axis, slab)
        if axis.reduction is not None:
            axis.reduction.merge(_emit, state, result)
            continue
        assert axis.output is not None
        for output, piece in zip(outputs, _tensors(result), strict=True):
            target = _cut(output, axis.output, axis.size, start, stop)
            piece = piece.unflatten(axis.output.dim, (axis.output.outer, -1))
            if axis.halo is not None:
                offset = (start - slab.start) * axis.output.inner
                piece = piece.narrow(axis.output.dim + 1, offset, target.shape[axis.output.dim + 1])
            assert piece.shape == target.shape, f"a piece has shape {piece.shape}, not {target.shape}"
            target.copy_(piece)
    return _tensors(axis.reduction.finish(_emit, state)) if axis.reduction else outputs


def _piece(op: Any, args: Any, kwargs: Any, axis: Axis, part: Part) -> Any:
    places = iter(axis.inputs)

    def local(tensor: torch.Tensor) -> torch.Tensor:
        place = next(places)
        return (
            tensor
            if place is None
            else _cut(tensor, place, axis.size, part.start, part.stop).flatten(place.dim, place.dim + 1)
        )

    args, kwargs = substitute((args, kwargs), torch.Tensor, local)
    return (
        op(*args, **kwargs)
        if axis.apply is None
        else axis.apply(_emit, named_arguments(op, args, kwargs), part)
    )


def axes_of(call: OpCall) -> Sequence[Axis]:
    """The axes that the loaded plugins give a call. A kernel that stands in for an operator can use its."""
    return manager().hook.snugfit_axis_rules(call=call) or ()
