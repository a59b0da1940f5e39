"""The temporaries of matrix products, which depend on the library behind them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from snugfit._graph.layouts import HALF
from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._cost.copies import copies, perhaps, wide_itemsize
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs, Perhaps
from snugfit_meta_prop._operators import entry

# CUTLASS keeps 512 bytes of descriptors for each multiprocessor: 66 KiB on an H100. This allows for 256.
_GROUPED_SCRATCH_BYTES = 128 << 10


def _blas_reads(matrix: TensorMetadata) -> bool:
    """BLAS takes rows or columns with no gaps inside, which do not overlap."""
    if matrix.ndim < 2:
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))


def _as_matrix(tensor: TensorMetadata) -> TensorMetadata | None:
    """The tensor with its leading dimensions merged; None if that takes a copy."""
    leading = [
        (size, step) for size, step in zip(tensor.shape[:-1], tensor.stride[:-1], strict=True) if size != 1
    ]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in pairwise(leading)):
        return None
    shape, down = (math.prod(tensor.shape[:-1]), tensor.shape[-1]), leading[-1][1] if leading else 1
    return tensor._replace(shape=shape, stride=(down, tensor.stride[-1]))


def _gemm(operands: Sequence[TensorMetadata], output: TensorMetadata) -> list[int]:
    if output.device.type == "cuda" or output.dtype not in HALF:
        # The CPU copies one matrix of a batch at a time.
        whole = output.device.type == "cuda"
        # BLAS may also look at the stride of a dimension of length 1.
        sizes = [t.nbytes if whole else math.prod(t.shape[-2:]) * t.dtype.itemsize for t in operands]
        is_thin = [t.ndim < 2 or 1 in t.shape[-2:] for t in operands]
        return [
            Perhaps(size) if thin else size
            for size, thin, t in zip(sizes, is_thin, operands, strict=True)
            if not _blas_reads(t) or (thin and (not is_contiguous(t) or (whole and t.ndim > 2)))
        ]
    # oneDNN wants dense operands, and each thread packs blocks of them and accumulates in float32.
    sizes = [
        Perhaps(t.nbytes)
        for t in operands
        if not is_contiguous(t) and not (t.ndim == 2 and t.stride == (1, t.shape[0]))
    ]
    depth, columns = operands[0].shape[-1] + 32, (output.shape[-1] if output.ndim else 1) + 64
    packed = 2 * depth * (min(columns, 512) + 256) + 4 * min(output.numel + 4096, 1 << 18)
    if not private.cpu_has_amx():
        packed = 2 * depth * 64 + (1 << 17)
    # It packs a transposed left operand too, as in every weight's gradient, which took up to 420 KB more.
    packed += (1 << 19) * (operands[0].stride[-1] != 1)
    if output.dtype is torch.bfloat16 and private.cpu_emulates_bfloat16():
        sizes.append(Perhaps(4 * output.numel))  # It then accumulates the whole result in float32.
    return [*sizes, Perhaps(torch.get_num_threads() * (packed + 8192))]


@entry(TEMPORARIES, "mm bmm addmm baddbmm mv addmv dot vdot")
def _product(call: OpCall, outputs: Outputs) -> list[int]:
    return _gemm(call.inputs[-2:], outputs[0])


@entry(TEMPORARIES, "linear.default matmul.default")
def _linear(call: OpCall, outputs: Outputs) -> list[int] | None:
    source, weight = call.inputs[:2]
    if source.ndim == 2 and weight.ndim > 2:
        # A matrix that learns multiplies the whole batch at once, transposed; the result is then copied.
        return [*perhaps([weight.nbytes, outputs[0].nbytes]), *_gemm([source], outputs[0])]
    if weight.ndim == 3 and source.ndim == 3 and 1 in (weight.shape[0], source.shape[0]):
        # A batch of one may be folded away, or be expanded and then copied.
        whole = [outputs[0].shape[0] * each.nbytes // max(each.shape[0], 1) for each in call.inputs]
        if not all(map(is_contiguous, call.inputs)):
            return [*perhaps(whole), *_gemm([source, weight], outputs[0])]
    if weight.ndim != 2:
        return None
    matrix = _as_matrix(source)
    # With a bias, or a weight that requires a gradient, any input with gaps is copied.
    if matrix is None or (source.ndim > 2 and not is_contiguous(source)):
        dense = source._replace(shape=(1, source.shape[-1]), stride=(source.shape[-1], 1))
        return [Perhaps(source.nbytes), *_gemm([dense, weight], outputs[0])]
    return _gemm([matrix, weight], outputs[0])


def repeated_weight_bytes(call: OpCall) -> int:
    """What a product with a frozen weight takes besides.

    Unless the input is contiguous, such a weight is expanded for a batched product, which may be copied.
    """
    if call.op not in (torch.ops.aten.linear.default, torch.ops.aten.matmul.default):
        return 0
    source, weight = call.inputs[:2]
    batched = source.ndim > 2 and weight.ndim == 2 and not is_contiguous(source)
    is_copied = source.dtype in HALF if source.device.type == "cpu" else not _blas_reads(weight)
    return math.prod(source.shape[:-2]) * weight.nbytes * (batched and is_copied)


@entry(TEMPORARIES, "_grouped_mm.default")
def _grouped(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA's kernel for bfloat16 has each group's addresses and strides in memory, and a workspace."""
    first, output = call.inputs[0], outputs[0]
    groups = call["offs"].numel if call["offs"] is not None else first.shape[0]
    workspace = [128 * groups, _GROUPED_SCRATCH_BYTES] * (output.device.type == "cuda")
    return [4096, *workspace, *_gemm([first], output)]


@entry(TEMPORARIES, "_cdist_forward")
def _distances(call: OpCall, outputs: Outputs) -> list[int]:
    batch = math.prod(outputs[0].shape[:-2])
    return perhaps(batch * math.prod(tensor.shape[-2:]) * tensor.dtype.itemsize for tensor in call.inputs)


@entry(TEMPORARIES, "_euclidean_dist")
def _distances_by_product(call: OpCall, outputs: Outputs) -> list[int]:
    """Each side is squared, scaled, and joined with two more columns."""
    padded = [(t.numel + 4 * math.prod(t.shape[:-1])) * t.dtype.itemsize for t in call.inputs]
    # Half precision is squared and summed in float32, and oneDNN packs the product's operands.
    half = [4 * max(padded), torch.get_num_threads() << 20] * (outputs[0].dtype in HALF)
    return [*padded, *perhaps([max(padded), *half])]


@entry(TEMPORARIES, "lstm.input gru.input rnn_tanh.input rnn_relu.input")
def _recurrent(call: OpCall, outputs: Outputs) -> list[int]:
    """A layer's gates for every step, its input and its steps' outputs, and the weights repacked."""
    scratch = 32 << 20 if outputs[0].device.type == "cuda" else 1 << 20
    steps = 24 if call.op is torch.ops.aten.lstm.input and outputs[0].device.type == "cpu" else 8
    whole = outputs[0].numel * wide_itemsize(outputs[0])
    return [Perhaps(steps * whole + 2 * sum(tensor.nbytes for tensor in call.inputs) + scratch)]


@entry(TEMPORARIES, "lstm_cell.default gru_cell.default")
def _cell(call: OpCall, outputs: Outputs) -> list[int] | None:
    """CUDA's has a fused kernel, which takes the gates of both products and keeps its own for a backward."""
    gates = 12 if call.op is torch.ops.aten.lstm_cell.default else 11
    return (
        [gates * outputs[0].nbytes, *perhaps(copies(call.inputs))]
        if outputs[0].device.type == "cuda"
        else None
    )
