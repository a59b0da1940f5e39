"""Operators that write to the places that an index or a mask names."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from snugfit.internal.layouts import HALF, is_contiguous
from snugfit.internal.operators import Emit
from snugfit.internal.sizes import common_shape, in_numbers
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._ops.reductions import extreme_value
from snugfit_meta_prop._tables.axes import Apply, again, broadcast, other_dims, rule
from snugfit_meta_prop._tables.costs import BEYOND_TRACED, TEMPORARIES, Outputs, copies, is_on_cpu, perhaps
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
# Indices are few if there are this many times more places that they could name.
_FEW = 4
_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1}


def _accumulating(call: OpCall, output: TensorMetadata, name: str) -> tuple[Apply, Reduction]:
    """For an axis of the scattered argument, `name`. Each piece goes straight into the total."""
    kind, has_self = call.named().get("reduce", "sum"), call.named().get("include_self", True)
    is_wide = output.dtype in HALF and kind in _IDENTITIES
    total = output._replace(dtype=torch.float32 if is_wide else output.dtype)
    in_place = getattr(getattr(aten, f"{call.op.overloadpacket.__name__}_"), call.op._overloadname)
    options = (
        {"reduce": kind.replace("mean", "sum"), "include_self": True} if "reduce" in call.named() else {}
    )
    state = [(total, 0.0)]
    if not has_self:
        state.append(
            (total, _IDENTITIES[kind] if kind in _IDENTITIES else extreme_value(total.dtype, kind == "amax"))
        )
    if counts := kind == "mean" or not has_self:
        state.append((output._replace(dtype=torch.int32), has_self))

    def merge(emit: Emit, totals: Sequence[Any], pieces: Sequence[Any]) -> None:
        (named,) = pieces
        values = emit(aten._to_copy.default, named[name], dtype=total.dtype) if is_wide else named[name]
        again(emit, in_place, named, **{"self": totals[not has_self], name: values}, **options)
        if counts:
            ones = emit(aten.ones_like.default, named["index"], dtype=torch.int32)
            emit(aten.scatter_add_.default, totals[-1], named["dim"], named["index"], ones)

    def finish(emit: Emit, totals: Sequence[Any]) -> Any:
        result = totals[not has_self]
        result = emit(aten.div.Tensor, result, totals[-1]) if kind == "mean" else result
        if not has_self:
            result = emit(aten.where.self, emit(aten.gt.Scalar, totals[-1], 0), result, totals[0])
        return emit(aten._to_copy.default, result, dtype=output.dtype) if is_wide else result

    return lambda emit, named, part: (named,), Reduction(state, merge, finish, initial_input=0)


@rule("index_add.default")
def _index_add_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim in other_dims(call["dim"], output.ndim):
        yield Axis(output.shape[dim], [Along(dim), None, Along(dim)], Along(dim))
    if output.ndim and call.inputs[1].ndim:
        inputs = [None, Along(0), Along(call["dim"] % output.ndim)]
        yield Axis(call.inputs[1].numel, inputs, None, *_accumulating(call, output, "source"))


@rule("index_put.default")
def _index_put_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """The values line up with what `index` would read."""
    _, *indices, values = call.inputs
    indexed = [dim for dim, index in enumerate(call["indices"]) if index is not None]
    if not indices or any(each.dtype in _MASKS for each in indices):
        if len(indices) == values.numel == 1:  # It fills where the mask is true.
            for dim, size in enumerate(output.shape):
                place = Along(dim - indexed[0]) if 0 <= dim - indexed[0] < indices[0].ndim else None
                yield Axis(size, [Along(dim), place, None], Along(dim))
        return
    kept = [dim for dim in range(output.ndim) if dim not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    shape = common_shape(*(each.shape for each in indices))
    for at, dim in enumerate(kept):
        place = broadcast(values, at - len(kept) - len(shape) * (at < first))
        yield Axis(output.shape[dim], [Along(dim), *[None] * len(indices), place], Along(dim))
    for at, size in enumerate(shape if call["accumulate"] else ()):
        inputs = [broadcast(each, at - len(shape)) for each in indices]
        place = broadcast(values, first + at - len(kept) - len(shape))
        yield Axis(size, [None, *inputs, place], None, *_accumulating(call, output, "values"))

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """What belongs to other pieces is written into a spare row."""
        length, (own, inside) = part.stop - part.start, index_within(emit, call, named, dim, part)
        local = [*named["indices"][:dim], emit(aten.where.ScalarOther, inside, own, length)]
        padded = emit(aten.constant_pad_nd.default, named["self"], [*[0, 0] * (output.ndim - dim - 1), 0, 1])
        again(
            emit, aten.index_put_.default, named, self=padded, indices=[*local, *named["indices"][dim + 1 :]]
        )
        return emit(aten.clone.default, emit(aten.slice.Tensor, padded, dim, 0, length))

    for dim in indexed if picks_few(call) else ():
        inputs = [Along(dim), *[None] * (len(indices) + 1)]
        yield Axis(output.shape[dim], inputs, Along(dim), partial(apply, dim), positional=True)


def picks_few(call: OpCall) -> bool:
    """Whether it indexes so few places, as labels do, that each piece can afford to look at all."""
    source, indices = call.inputs[0], [each for each in call["indices"] if each is not None]
    count = math.prod(common_shape(*(each.shape for each in indices)))
    return len(indices) > 1 and in_numbers(count) * _FEW <= in_numbers(
        math.prod(source.shape[: len(call["indices"])])
    )


def index_within(emit: Emit, call: OpCall, named: dict[str, Any], dim: int, part: Part) -> tuple[Any, Any]:
    """The index of `dim` in a piece, and whether it lies there. A look-up wraps it and checks its bounds."""
    source = call.inputs[0]
    places = emit(aten.arange.start, -part.start, -part.start + source.shape[dim], device=source.device)
    shifted = emit(aten.index.Tensor, places, [named["indices"][dim]])
    own = emit(aten.clamp.default, shifted, 0, part.stop - part.start - 1)
    return own, emit(aten.eq.Tensor, own, shifted)


def picks_one(call: OpCall) -> bool:
    """Whether there is one index for each row, as there is one label."""
    source, index, *others = call.inputs
    one = source.ndim == index.ndim > 0 and index.shape[call["dim"]] == 1
    return one and source.dtype.is_floating_point and all(each.shape == index.shape for each in others)


def within_piece(
    emit: Emit, call: OpCall, named: dict[str, Any], part: Part
) -> tuple[Any, Callable[[Any], Any]]:
    """The index into a piece, and a function that zeroes the values whose index lies outside it."""
    source, shifted = call.inputs[0], emit(aten.sub.Tensor, named["index"], part.start)
    index = emit(aten.clamp.default, shifted, 0, part.stop - part.start - 1)
    # Gathering the zeros raises for an index that is out of bounds, as the whole call would.
    zero = emit(aten.full.default, [], 0, dtype=source.dtype, device=source.device)
    zeros = emit(aten.expand.default, zero, list(source.shape))
    zeros = emit(aten.gather.default, zeros, named["dim"], named["index"])
    inside = emit(aten.eq.Tensor, index, shifted)
    return index, lambda values: emit(aten.where.self, inside, values, zeros)


@rule("scatter.src scatter.value scatter_add.default scatter_reduce.two")
def _scatter_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape):
        same = all(tensor.ndim == output.ndim and tensor.shape[dim] == size for tensor in call.inputs)
        if same and dim != call["dim"] % output.ndim:
            yield Axis(size, [Along(dim)] * len(call.inputs), Along(dim))
    if call.op is aten.scatter_add.default and picks_one(call):

        def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
            index, keep = within_piece(emit, call, named, part)
            return again(emit, call.op, named, index=index, src=keep(named["src"]))

        dim = call["dim"] % output.ndim
        yield Axis(output.shape[dim], [Along(dim), None, None], Along(dim), apply, positional=True)
    adds = call.op is aten.scatter_add.default or (
        call.op is aten.scatter_reduce.two and output.dtype.is_floating_point
    )
    if adds and output.ndim and call.inputs[1].shape == call.inputs[2].shape:
        place = Along(call["dim"] % output.ndim)
        yield Axis(
            call.inputs[1].shape[place.dim], [None, place, place], None, *_accumulating(call, output, "src")
        )


def sorting(count: int) -> list[int]:
    """CUDA adds rows in a fixed order by sorting their indices, with the positions that they came from."""
    return perhaps([8 * count] * 8 + [1 << 16])


def _is_ordered(output: TensorMetadata) -> bool:
    """In deterministic mode, CUDA's scatters all go through a sorting `index_put`."""
    return output.device.type == "cuda" and torch.are_deterministic_algorithms_enabled()


def _by_rows(output: TensorMetadata, rows: int) -> list[int]:
    """With several threads the CPU may sort the indices of whole rows, and add half precision in float32."""
    order = [8 * rows] * 4 + [8 * (output.shape[0] + 1)] * 2 if rows and output.ndim else []
    return perhaps([4 * output.numel] * (output.dtype in HALF) + order)


def _widened(index: TensorMetadata) -> list[int]:
    return [8 * index.numel] * (index.device.type == "cpu" and index.dtype != torch.int64)


@entry(TEMPORARIES, "index_add.default index_add_.default")
def _index_add_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    (_, index, source), output = call.inputs, outputs[0]
    if _is_ordered(output):
        return [*perhaps([source.nbytes, source.nbytes, output.nbytes]), *sorting(index.numel)]
    if output.device.type == "cuda":
        return []
    is_by_rows = output.ndim > 1 and call["alpha"] == 1 and call["dim"] in (0, -1, output.ndim - 1)
    return [*copies([index]), *_by_rows(output, index.numel * (call["dim"] == 0)) * is_by_rows]


@entry(TEMPORARIES, "index_copy.default index_copy_.default")
def _index_copy_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    if _is_ordered(outputs[0]):
        return _index_add_temporaries(call, outputs)
    return perhaps(copies(call.inputs[1:2]))


@entry(TEMPORARIES, "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default")
@entry(TEMPORARIES, "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce scatter_add_.default")
@entry(TEMPORARIES, "scatter_reduce.two scatter_reduce_.two")
def _scatter_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    output, index, source = outputs[0], call.inputs[1], call.inputs[-1]
    sizes = []
    if call.named().get("reduce") == "mean":  # It counts, by scattering ones.
        sizes = [output.nbytes, source.nbytes, output.numel]
        sizes = perhaps(sizes) if 0 in index.stride and output.device.type == "cpu" else sizes
    if _is_ordered(output):
        copied = [index.numel * output.dtype.itemsize, output.nbytes]
        return [*sizes, *perhaps(copied), *sorting(index.numel * output.ndim)]
    if output.device.type == "cuda":
        return sizes
    adds = "add" in call.op.name() or "reduce" in call.op.name()
    rows = index.shape[0] if adds and call["dim"] == 0 and 0 in index.stride[1:] else 0
    return [*sizes, *_widened(index), *_by_rows(output, rows)]


@entry(TEMPORARIES, "gather.default")
def _gather_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    widens = is_on_cpu(outputs) and outputs[0].dtype in HALF
    return [*_widened(call.inputs[1]), *perhaps([4 * outputs[0].numel]) * widens]


@entry(TEMPORARIES, "index_put.default index_put_.default _index_put_impl.default _index_put_impl_.default")
def _index_put_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    (_, *indices, values), output = call.inputs, outputs[0]
    on_cuda, masks = output.device.type == "cuda", [each for each in indices if each.dtype in _MASKS]
    is_number = values.numel == 1 and values.device.type == "cpu"
    if len(indices) == len(masks) == 1 and is_number and not call["accumulate"]:  # It is a `masked_fill`.
        return perhaps([masks[0].numel] * (masks[0].device != output.device))
    if masks:
        # A mask becomes an index for each of its dimensions, as long as the count of elements that it picks.
        count = max(each.numel for each in indices)
        sizes = perhaps([*(8 * each.numel * each.ndim for each in indices), *[8 * count + 4096] * on_cuda])
    else:
        count = math.prod(common_shape(*(each.shape for each in indices)))
        sizes = [
            8 * each.numel for each in indices if each.dtype != torch.int64 or each.device != output.device
        ]
    if not on_cuda:
        return sizes
    sizes += perhaps([8 * count] * len(indices)) * (len(indices) > 1)
    if not (call["accumulate"] or _is_ordered(output)):
        return sizes
    indexed = math.prod(size for size, index in zip(output.shape, call["indices"], strict=False) if index)
    spread = max(count * output.nbytes // max(indexed, 1), values.nbytes)
    # The indexed dimensions are moved to the front, which copies the result unless they stand there.
    moved = None in call["indices"] or not is_contiguous(output)
    return [*sizes, *perhaps([8 * count, spread, *[output.nbytes] * 2 * moved]), *sorting(count)]


@entry(TEMPORARIES, "masked_scatter.default masked_scatter_.default")
def _masked_scatter_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA first counts, for each place, how many were picked before it."""
    (_, mask, source), output = call.inputs, outputs[0]
    if output.device.type == "cpu":
        return copies([source])
    spread = [output.numel] * (mask.numel != output.numel or not is_contiguous(mask))
    return [8 * output.numel, *spread, *copies([source]), *perhaps([output.numel // 16 + 4096])]


@entry(TEMPORARIES, "masked_scatter_backward.default")
def _masked_scatter_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The picked elements are found, and then joined with zeros."""
    gradient = call.inputs[0]
    places = 8 * gradient.numel * (gradient.ndim + 1)
    return perhaps([gradient.nbytes, gradient.numel, max(places, outputs[0].nbytes), 1 << 13])


@entry(BEYOND_TRACED, "masked_fill.Tensor index_put.default")
def _picked_beyond_traced(call: OpCall, largest: TensorMetadata) -> int:
    """The gradient of what was written is picked out by the mask."""
    has_mask = any(each.dtype == torch.bool for each in call.inputs)
    return largest.numel * (8 * max(largest.ndim, 2) + largest.dtype.itemsize) * has_mask
