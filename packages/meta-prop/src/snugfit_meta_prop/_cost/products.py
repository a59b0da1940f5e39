"""The temporaries of matrix products and convolutions, which depend on the library behind them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from snugfit._graph.layouts import CONVOLUTIONS, HALF, is_channels_last, is_dense_channels_last, uses_onednn
from snugfit._graph.values import is_contiguous
from snugfit._torch_private import uses_tf32
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._cost.onednn import onednn_workspace, padded_bytes, unfolded_elements
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry

# Kernels that split the inner axis over the whole card took up to 6.6 MiB for that on an H100, at any size.
_CUDNN_SCRATCH_BYTES = 7 << 20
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
        # cuBLAS also looks at the stride of a dimension of length 1.
        unread = (t for t in operands if not _blas_reads(t) or (whole and 1 in t.shape[-2:] and t.ndim > 2))
        return [t.nbytes if whole else math.prod(t.shape[-2:]) * t.dtype.itemsize for t in unread]
    # oneDNN wants dense operands, and each thread packs blocks of them and accumulates in float32.
    sizes = [
        t.nbytes
        for t in operands
        if not is_contiguous(t) and not (t.ndim == 2 and t.stride == (1, t.shape[0]))
    ]
    depth, columns = operands[0].shape[-1] + 32, (output.shape[-1] if output.ndim else 1) + 64
    packed = 2 * depth * (min(columns, 512) + 256) + 4 * min(output.numel + 4096, 1 << 18)
    if not private.cpu_has_amx():
        packed = 2 * depth * 64 + (1 << 17)
    # It packs a transposed left operand too, as in every weight's gradient, which took up to 208 KB more.
    packed += (1 << 18) * (operands[0].stride[-1] != 1)
    if output.dtype is torch.bfloat16 and private.cpu_emulates_bfloat16():
        sizes.append(4 * output.numel)  # It then accumulates the whole result in float32.
    return [*sizes, torch.get_num_threads() * (packed + 8192)]


@entry(TEMPORARIES, "mm bmm addmm baddbmm mv addmv")
def _product(call: OpCall, outputs: Outputs) -> list[int]:
    return _gemm(call.inputs[-2:], outputs[0])


@entry(TEMPORARIES, "linear.default matmul.default")
def _linear(call: OpCall, outputs: Outputs) -> list[int] | None:
    source, weight = call.inputs[:2]
    if source.ndim == 2 and weight.ndim > 2:
        # A matrix that learns multiplies the whole batch at once, transposed; the result is then copied.
        return [weight.nbytes, outputs[0].nbytes, *_gemm([source], outputs[0])]
    if weight.ndim != 2:
        return None
    matrix = _as_matrix(source)
    # With a bias, or a weight that requires a gradient, any input with gaps is copied.
    if matrix is None or (source.ndim > 2 and not is_contiguous(source)):
        dense = source._replace(shape=(1, source.shape[-1]), stride=(source.shape[-1], 1))
        return [source.nbytes, *_gemm([dense, weight], outputs[0])]
    return _gemm([matrix, weight], outputs[0])


def repeated_weight_bytes(call: OpCall) -> int:
    """What a product with a frozen weight takes besides.

    Unless the input is contiguous, such a weight is expanded for a batched product, and oneDNN copies that.
    """
    if call.op not in (torch.ops.aten.linear.default, torch.ops.aten.matmul.default):
        return 0
    source, weight = call.inputs[:2]
    batched = source.ndim > 2 and weight.ndim == 2 and not is_contiguous(source)
    return (
        math.prod(source.shape[:-2])
        * weight.nbytes
        * (batched and source.device.type == "cpu" and source.dtype in HALF)
    )


@entry(TEMPORARIES, "_grouped_mm.default")
def _grouped(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA's kernel for bfloat16 has each group's addresses and strides in memory, and a workspace."""
    first, output = call.inputs[0], outputs[0]
    groups = call["offs"].numel if call["offs"] is not None else first.shape[0]
    workspace = [128 * groups, _GROUPED_SCRATCH_BYTES] * (output.device.type == "cuda")
    return [4096, *workspace, *_gemm([first], output)]


@entry(TEMPORARIES, CONVOLUTIONS)
def _convolution(call: OpCall, outputs: Outputs) -> list[int]:
    (image, weight), output, named = call.inputs[:2], outputs[0], call.named()
    channels_last = is_channels_last(output)
    as_it_is = is_dense_channels_last(image) if channels_last else is_contiguous(image)
    sizes = [image.nbytes] * (not as_it_is) + [weight.nbytes] * (
        channels_last + 2 * (not is_contiguous(weight))
    )
    if named["padding"] == "same" and any(size % 2 == 0 for size in weight.shape[2:]):
        sizes.append(
            image.nbytes // math.prod(image.shape[2:]) * math.prod(size + 1 for size in image.shape[2:])
        )
    if image.ndim < weight.ndim:
        image, output = (
            t._replace(shape=(1, *t.shape), stride=(t.numel, *t.stride)) for t in (image, output)
        )
    transposed = "transpose" in call.op.name() or bool(named.get("transposed"))
    if image.device.type == "cuda":
        return sizes + cudnn_workspace(image, weight, output, named["groups"], transposed)
    return sizes + _cpu_convolution(image, weight, output, named, transposed)


def cudnn_workspace(
    image: TensorMetadata, weight: TensorMetadata, output: TensorMetadata, groups: int, transposed: bool
) -> list[int]:
    """Tensor cores read channels last and the other kernels channels first, so cuDNN's workspace may hold
    both images in the other layout. It does not say in advance; these cases were fitted to measurements."""
    last, depthwise = is_channels_last(output), groups == image.shape[1] > 1
    if depthwise and not last and not transposed:
        return []  # Torch has its own kernel for these.
    multiple = 8 if depthwise or groups == 1 else 16 * groups
    if image.dtype not in HALF and not uses_tf32("convolution"):
        stages, multiple = last or groups > 1, 1
    else:
        aligned = image.shape[1] % multiple == 0 and output.shape[1] % multiple == 0
        pointwise = math.prod(weight.shape[2:]) == 1
        if depthwise:
            direct = not (pointwise or transposed) and image.shape[2:] == output.shape[2:]
        else:
            direct = groups == 1 and (image.dtype in HALF or pointwise)
        stages = not (last and aligned and direct)
    # Narrow groups are padded to whole tiles.
    times = 1 if groups == 1 else 4 if depthwise else 2
    staged = times * (padded_bytes(image, multiple) + padded_bytes(output, multiple)) if stages else 0
    return [staged + 2 * padded_bytes(weight, 8, (0,) if depthwise else (0, 1)) + _CUDNN_SCRATCH_BYTES]


def _cpu_convolution(
    image: TensorMetadata,
    weight: TensorMetadata,
    output: TensorMetadata,
    named: dict[str, Any],
    transposed: bool,
) -> list[int]:
    groups, kernel = named["groups"], weight.shape[2:]
    columns = unfolded_elements(image if transposed else output, weight)
    unit_steps = all(step == 1 for name in ("stride", "dilation") for step in named[name])
    if not uses_onednn(image, kernel, named):
        pointwise = unit_steps and math.prod(kernel) == 1 and image.shape[2:] == output.shape[2:]
        unfolded = [image.shape[0] * columns * image.dtype.itemsize] * (transposed or not pointwise)
        if len(kernel) == 3:
            # A transposed result starts as a tensor like the image; a group's columns may outlive their turn.
            unfolded += [image.nbytes] * transposed + unfolded * (groups > 1)
        # Groups run one by one on copies, and their results are joined. A bias is spread by ones.
        ones = output.nbytes // output.shape[1]
        return [*unfolded, *[image.nbytes, output.nbytes] * (groups > 1), ones, output.nbytes * transposed]
    return onednn_workspace(image, weight, output, named, transposed, columns)
