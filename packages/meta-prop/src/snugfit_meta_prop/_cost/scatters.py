"""The temporaries of kernels that write to the places that an index or a mask names."""

from __future__ import annotations

import math

import torch

from snugfit._graph.layouts import HALF
from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry

_MASKS = (torch.bool, torch.uint8)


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
def _index_add(call: OpCall, outputs: Outputs) -> list[int]:
    (_, index, source), output = call.inputs, outputs[0]
    if _is_ordered(output):
        return [*perhaps([source.nbytes, source.nbytes, output.nbytes]), *sorting(index.numel)]
    if output.device.type == "cuda":
        return []
    is_by_rows = output.ndim > 1 and call["alpha"] == 1 and call["dim"] in (0, -1, output.ndim - 1)
    return [*copies([index]), *_by_rows(output, index.numel * (call["dim"] == 0)) * is_by_rows]


@entry(TEMPORARIES, "index_copy.default index_copy_.default")
def _index_copy(call: OpCall, outputs: Outputs) -> list[int]:
    return _index_add(call, outputs) if _is_ordered(outputs[0]) else perhaps(copies(call.inputs[1:2]))


@entry(TEMPORARIES, "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default")
@entry(TEMPORARIES, "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce scatter_add_.default")
@entry(TEMPORARIES, "scatter_reduce.two scatter_reduce_.two")
def _scatter(call: OpCall, outputs: Outputs) -> list[int]:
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
def _gather(call: OpCall, outputs: Outputs) -> list[int]:
    output, index = outputs[0], call.inputs[1]
    return [
        *_widened(index),
        *perhaps([4 * output.numel]) * (output.device.type == "cpu" and output.dtype in HALF),
    ]


@entry(TEMPORARIES, "index_put.default index_put_.default _index_put_impl.default _index_put_impl_.default")
def _index_put(call: OpCall, outputs: Outputs) -> list[int]:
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
        count = math.prod(torch.broadcast_shapes(*(each.shape for each in indices)))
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
def _masked_scatter(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA first counts, for each place, how many were picked before it."""
    (_, mask, source), output = call.inputs, outputs[0]
    if output.device.type == "cpu":
        return copies([source])
    spread = [output.numel] * (mask.numel != output.numel or not is_contiguous(mask))
    return [8 * output.numel, *spread, *copies([source]), *perhaps([output.numel // 16 + 4096])]


@entry(TEMPORARIES, "masked_scatter_backward.default")
def _masked_scatter_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """The picked elements are found, and then joined with zeros."""
    gradient = call.inputs[0]
    places = 8 * gradient.numel * (gradient.ndim + 1)
    return perhaps([gradient.nbytes, gradient.numel, max(places, outputs[0].nbytes), 1 << 13])
