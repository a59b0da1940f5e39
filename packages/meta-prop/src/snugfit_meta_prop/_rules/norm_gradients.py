"""The operators that normalisations are differentiated into."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.infer import infer
from snugfit._graph.values import instances
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._rules.table import Apply, again, aten, first_input, rule

ours = torch.ops.snugfit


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

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        for total, each in zip(state, partial, strict=True):
            emit(aten.add_.Tensor, total, each)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        results = iter(
            total if each.dtype == wide.dtype else emit(aten._to_copy.default, total, dtype=each.dtype)
            for total, each, (wide, _) in zip(state, outputs, totals, strict=True)
        )
        return tuple(each and next(results) for each in whole) if several else next(results)

    totals = [(each._replace(dtype=torch.promote_types(each.dtype, torch.float32)), 0.0) for each in outputs]
    return Axis(size, inputs, None, apply, Reduction(totals, merge, finish), halo)


@rule("native_layer_norm.default _fused_rms_norm.default")
def _rows(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - len(call["normalized_shape"])))


@rule("native_layer_norm_backward.default _fused_rms_norm_backward.default")
def _rows_backward(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        # The kernels read the statistics as contiguous, whatever their strides.
        dense = {
            name: emit(aten.contiguous.default, named[name]) for name in ("mean", "rstd") if name in named
        }
        return again(emit, call.op, named, **dense)

    shape, (of_input, *of_parameters) = call["input"].shape, call["output_mask"]
    for dim, size in enumerate(shape[: len(shape) - len(call["normalized_shape"])]):
        inputs = places(call, **dict.fromkeys(("grad_out", "input", "mean", "rstd"), Along(dim)))
        if not of_input:
            yield summed(call, size, inputs, apply)
        elif not any(of_parameters):
            yield Axis(size, inputs, Along(dim), apply)


@rule([ours.norm_moments.default])
def _moments(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    shape, groups = call["source"].shape, call["groups"]

    def fewer_groups(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, groups=part.stop - part.start)

    if groups is None:
        yield Axis(shape[1], [Along(1)], Along(0))
        yield _pooled_moments(call, output, 0)
    else:
        yield Axis(shape[0], [Along(0)], Along(0))
        yield Axis(groups, [Along(1, inner=shape[1] // groups)], Along(1), fewer_groups)
    yield from (_pooled_moments(call, output, dim) for dim in range(2, len(shape)))


def _pooled_moments(call: OpCall, output: TensorMetadata, dim: int) -> Axis:
    """Chan's update, which never subtracts large sums. Pieces are weighted by their length."""
    size = call["source"].shape[dim]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        steps = emit(aten.full.default, [], part.stop - part.start, dtype=torch.float64, device=output.device)
        return steps, *again(emit, call.op, named)

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        (count, squares, mean), (added, variance, new_mean) = state, partial
        emit(aten.add_.Tensor, count, added)
        shift = emit(aten.sub.Tensor, new_mean, mean)
        emit(aten.addcmul_.default, mean, shift, emit(aten.div.Tensor, added, count))
        spread = emit(aten.addcmul.default, variance, shift, emit(aten.sub.Tensor, new_mean, mean))
        emit(aten.addcmul_.default, squares, spread, added)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        moments = emit(aten.div.Tensor, state[1], size), state[2]
        return tuple(emit(aten._to_copy.default, each, dtype=output.dtype) for each in moments)

    total = output._replace(dtype=torch.float64)
    state = [(total._replace(shape=(), stride=()), 0.0), (total, 0.0), (total, 0.0)]
    return Axis(size, [Along(dim)], None, apply, Reduction(state, merge, finish))


@rule([ours.normalise.default, ours.norm_sums.default, ours.norm_input_gradient.default])
def _with_moments(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    shape, moments, reduces = call["source"].shape, call["mean"].shape, call.op is ours.norm_sums.default
    per_sample, width = len(moments) == 2, shape[1] // moments[-1]
    for dim, size in enumerate(shape):
        image, group, total, parameter = Along(dim), None, None, None
        if dim == 1:
            size, image, parameter = moments[-1], Along(1, inner=width), Along(0, inner=width)
            group, total = Along(len(moments) - 1), Along(len(moments) - 1, inner=width)
        elif dim == 0 and per_sample:
            group = total = Along(0)
        found = {"gradient": image, "source": image, "variance": group, "mean": group}
        inputs = places(call, **found, dots=total, sums=total, weight=parameter, bias=parameter)
        if reduces and total is None:
            yield summed(call, size, inputs)
        else:
            yield Axis(size, inputs, total if reduces else image)
