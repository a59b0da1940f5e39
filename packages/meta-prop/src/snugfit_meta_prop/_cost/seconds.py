"""Predicted time: the slowest of launching, moving bytes and computing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from snugfit._graph.cards import CARDS, Card, card_of
from snugfit._graph.layouts import CONVOLUTIONS, HALF
from snugfit._graph.values import memory_order, span_bytes
from snugfit._torch_private import uses_tf32
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.flops import ACCUMULATING_PRODUCTS
from snugfit_meta_prop._cost.tables import WORK
from snugfit_meta_prop._operators import (
    FUSED_ATTENTION,
    MATRIX_PRODUCTS,
    TILED_COPY,
    entry,
    is_pointwise,
    operators,
)


@dataclass(frozen=True)
class Rates:
    """What a device sustains. Planning measures nothing, as that would allocate."""

    launch_seconds: float
    """The least time that an operator takes, Python included."""
    start_seconds: float
    """What a kernel takes beyond its work, to fill and drain the device."""
    bytes_per_second: float
    fp32_flops: float
    half_flops: float
    tiles: int
    """How many tiles of a matrix product run at once."""
    tile: int


# An H100 SXM. Other cards are scaled from it by their properties. `benchmarks/operators.py` measures these.
_H100 = Rates(8e-6, 2.5e-6, 2.8e12, 51e12, 760e12, tiles=132, tile=128)
# Throughput for each multiprocessor against an H100's, by compute capability.
_TENSOR_CORES = {(6, 0): 0.06, (8, 0): 0.4, (9, 0): 1.0, (10, 0): 2.0, (10, 3): 2.0}
_FLOAT32_LANES = {(6, 0): 0.5, (7, 0): 0.5, (7, 5): 0.5, (8, 0): 0.5}


@cache
def _cuda_rates(card: Card) -> Rates:
    size = card.multiprocessors / _H100.tiles
    memory = card.bus_bytes_per_second / CARDS["H100"].bus_bytes_per_second or size
    return replace(
        _H100,
        bytes_per_second=_H100.bytes_per_second * memory,
        fp32_flops=_H100.fp32_flops * size * _FLOAT32_LANES.get(card.capability, 1.0),
        half_flops=_H100.half_flops * size * _TENSOR_CORES.get(card.capability, 0.25),
        tiles=card.multiprocessors,
    )


def rates_of(device: torch.device) -> Rates:
    if device.type == "cuda":
        return _cuda_rates(card_of(device))
    threads = torch.get_num_threads()
    return Rates(3e-6, 2e-6, 12e9 * threads**0.7, 90e9 * threads, 90e9 * threads, tiles=threads, tile=16)


def view_seconds(device: torch.device) -> float:
    """On a GPU a view's Python runs while earlier kernels do, so most of it is hidden."""
    return 0.5e-6 if device.type == "cuda" else 2e-6


def seconds_of(
    call: OpCall, outputs: Sequence[TensorMetadata], device: torch.device, flops: int, temporary_bytes: int
) -> float:
    rates = rates_of(device)
    if not outputs or call.op in _ONLY_ALLOCATES:
        return view_seconds(device)
    read = sum(min(tensor.nbytes, span_bytes(tensor)) for tensor in call.inputs)
    written = sum(tensor.nbytes for tensor in outputs)
    if call.op in _GATHERS:
        read = min(read, written)
    elif call.op in _OVERWRITES:
        read -= min(written, read)
    moving = (read + written + 2 * temporary_bytes) / rates.bytes_per_second
    if call.op in WORK:
        work = WORK[call.op](call, outputs[0], rates, flops, moving)
    else:
        work = moving * (
            _stride_penalty(call, outputs[0]) if is_pointwise(call.op) or call.op in _OVERWRITES else 1.5
        )
    return max(rates.launch_seconds, rates.start_seconds + work)


# Estimates, not measurements: the least depth of a share, and the most of the device that shares fill.
_SPLIT_DEPTH, _SPLIT_BUSY = 2048, 0.5
# In half precision with rows that are no multiple of 16 bytes, as for 50,257 logits: 100 to 135 TFLOP/s.
_MISALIGNED_SHARE = 0.17
_ONLY_ALLOCATES = set(operators("empty.memory_format empty_strided empty_like"))
_GATHERS = set(operators("embedding index.Tensor index_select gather"))
_OVERWRITES = set(operators("copy_.default fill_.Scalar fill_.Tensor zero_.default"))


def _stride_penalty(call: OpCall, output: TensorMetadata) -> float:
    """A kernel that cannot load whole vectors is slower, and one that transposes much slower."""
    large = [t for t in (*call.inputs, output) if t.shape == output.shape and t.numel > 1]
    innermost = {
        next((d for d in reversed(memory_order(t)) if t.shape[d] > 1 and t.stride[d]), 0) for t in large
    }
    narrow = 4 / min(max(output.dtype.itemsize, 2), 4)
    if len(innermost) > 1:
        return 6.0 * narrow
    alike = all(t.stride == output.stride or t.numel == 1 for t in call.inputs)
    return 1.0 if alike and span_bytes(output) == output.nbytes else 1.15 * narrow


def _peak_flops(rates: Rates, tensor: TensorMetadata, kind: str) -> float:
    if tensor.device.type == "cuda" and not card_of(tensor.device).is_ampere_or_later:
        return rates.half_flops if tensor.dtype is torch.float16 else rates.fp32_flops
    if tensor.dtype in HALF:
        return rates.half_flops
    if tensor.dtype == torch.float32 and tensor.device.type == "cuda" and uses_tf32(kind):
        return rates.half_flops / 2
    return rates.fp32_flops


def tiled_share(rates: Rates, batch: int, rows: int, columns: int) -> float:
    """The share of the device that a product keeps busy: small matrices leave tiles and cores idle."""
    tile = [
        min(rates.tile, max(rates.tile // 4, 1 << (max(size, 1) - 1).bit_length()))
        for size in (rows, columns)
    ]
    count = batch * math.ceil(rows / tile[0]) * math.ceil(columns / tile[1])
    slots = math.ceil(count / rates.tiles) * rates.tiles
    return max(batch * rows * columns / max(slots * tile[0] * tile[1], 1), 1e-3)


@entry(WORK, [*MATRIX_PRODUCTS, *ACCUMULATING_PRODUCTS])
def _product(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    columns = output.shape[-1] if output.ndim else 1
    batched = sum(tensor.ndim > 2 for tensor in call.inputs) > 1
    rows = output.shape[-2] if batched else output.numel // max(columns, 1)
    matrices, depth = output.numel // max(rows * columns, 1), flops / max(2 * output.numel, 1)
    busy = tiled_share(rates, matrices, rows, columns)
    if output.device.type == "cuda" and matrices == 1:
        # cuBLAS shares a long inner axis, such as that of a weight's gradient, among idle multiprocessors.
        busy = max(busy, min(busy * depth / _SPLIT_DEPTH, _SPLIT_BUSY))
    # A short inner axis leaves little work to hide each tile's loads and stores behind.
    rate = _peak_flops(rates, call.inputs[-1], "matmul") * busy * max(depth, 1) / (depth + rates.tile / 4)
    if output.device.type == "cuda" and any(map(_is_misaligned, (*call.inputs[-2:], output))):
        rate *= _MISALIGNED_SHARE
    return math.hypot(flops / rate, moving)


def _is_misaligned(matrix: TensorMetadata) -> bool:
    pitches = (step for size, step in zip(matrix.shape[-2:], matrix.stride[-2:], strict=True) if size > 1)
    return matrix.dtype in HALF and any(step > 1 and step % 8 for step in pitches)


@entry(WORK, CONVOLUTIONS)
def _convolution(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    channels = call.inputs[1].shape[0]
    busy = tiled_share(rates, 1, output.numel // max(channels, 1), channels)
    return flops / (0.9 * _peak_flops(rates, output, "convolution") * busy) + moving


@entry(WORK, [*operators("scaled_dot_product_attention.default"), FUSED_ATTENTION])
def _attention(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    rows, width = output.shape[-2:]
    is_ours = call.op.namespace == "snugfit"
    busy = tiled_share(rates, output.numel // max(rows * width, 1), rows, rates.tile)
    # The softmax costs the same for any head width, so it weighs most on narrow heads.
    if output.dtype in HALF:
        rate = rates.half_flops * min(width / 118, 0.85)
    else:
        rate = rates.fp32_flops * (1.2 if is_ours else 0.6)
    launch = 3 * rates.launch_seconds * is_ours
    return max(flops / max(rate * busy, 1), moving, launch)


@entry(WORK, [TILED_COPY])
def _tiled_copy(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return max(1.2 * moving, 4 * rates.launch_seconds)


@entry(WORK, "layer_norm.default")
def _layer_norm(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """CUDA gives each row a whole block of threads, however short the row."""
    rows = output.numel // max(math.prod(call["normalized_shape"]), 1)
    return max(1.3 * moving, rows * 0.17e-6 / rates.tiles * (output.device.type == "cuda"))
