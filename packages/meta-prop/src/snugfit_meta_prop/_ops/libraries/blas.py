"""What BLAS and oneDNN copy and pack for a matrix product."""

import math
from collections.abc import Sequence

import torch

from snugfit.internal.layouts import HALF, is_contiguous
from snugfit.plugin import TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._tables.costs import Perhaps, copies, perhaps


def blas_reads(matrix: TensorMetadata) -> bool:
    """BLAS takes rows or columns with no gaps inside, which do not overlap."""
    if matrix.ndim < 2:
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))


def gemm_temporaries(operands: Sequence[TensorMetadata], output: TensorMetadata) -> list[int]:
    if output.device.type == "cuda" or output.dtype not in HALF:
        # The CPU copies one matrix of a batch at a time.
        whole = output.device.type == "cuda"
        # BLAS may also look at the stride of a dimension of length 1.
        sizes = [t.nbytes if whole else math.prod(t.shape[-2:]) * t.dtype.itemsize for t in operands]
        is_thin = [t.ndim < 2 or 1 in t.shape[-2:] for t in operands]
        return [
            Perhaps(size) if thin else size
            for size, thin, t in zip(sizes, is_thin, operands, strict=True)
            if not blas_reads(t) or (thin and (not is_contiguous(t) or (whole and t.ndim > 2)))
        ]
    # oneDNN wants dense operands, and each thread packs blocks of them and accumulates in float32.
    sizes = perhaps(copies([t for t in operands if not (t.ndim == 2 and t.stride == (1, t.shape[0]))]))
    depth, columns = operands[0].shape[-1] + 32, (output.shape[-1] if output.ndim else 1) + 64
    packed = 2 * depth * (min(columns, 512) + 256) + 4 * min(output.numel + 4096, 1 << 18)
    if not private.cpu_has_amx():
        packed = 2 * depth * 64 + (1 << 17)
    # It packs a transposed left operand too, as in every weight's gradient, which took up to 420 KB more.
    packed += (1 << 19) * (operands[0].stride[-1] != 1)
    if output.dtype is torch.bfloat16 and private.cpu_emulates_bfloat16():
        sizes.append(Perhaps(4 * output.numel))  # It then accumulates the whole result in float32.
    return [*sizes, Perhaps(torch.get_num_threads() * (packed + 8192))]
