"""The operator `snugfit::dense_copy`: `contiguous()` in tiles, for a copy that transposes.

Torch's copy reads one element for each memory transaction when the source's innermost dimension is not the
result's. On an H100 it takes 2.5 ms to turn bfloat16 (800, 800, 128) into (128, 800, 800).
"""

import math

import torch
from torch import Tensor

from snugfit_kernels._common.switch import UnlessItFails, uses_triton

_LIBRARY = torch.library.Library("snugfit", "FRAGMENT")
_LIBRARY.define("dense_copy(Tensor source) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))

_TILE, _SHORTEST_SIDE = 64, 16
_AS_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dense_copy(source: Tensor) -> Tensor:
    """A contiguous copy of `source`. It allocates nothing else, and has no backward."""
    result: Tensor = torch.ops.snugfit.dense_copy.default(source)
    return result


def dense_copy_twin(source: Tensor) -> Tensor:
    return source.clone(memory_format=torch.contiguous_format)


def copy_in_tiles(source: Tensor) -> Tensor | None:
    """None where the copy does not transpose, or tiles would be mostly empty."""
    dims = _merged(source)
    across = next((at for at, (_, step, _) in enumerate(dims[:-1]) if step == 1), None)
    if across is None or min(dims[across][0], dims[-1][0]) < _SHORTEST_SIDE or source.is_complex():
        return None
    from snugfit_kernels._dense_copy.triton_kernels import copy_kernel

    (rows, _, row_step), (columns, column_step, _) = dims.pop(across), dims.pop()
    sizes, source_steps, result_steps = zip(*(dims or [(1, 0, 0)]), strict=True)
    result, bits = source.new_empty(source.shape), _AS_BITS[source.element_size()]
    grid = (math.prod(sizes) * -(-rows // _TILE) * -(-columns // _TILE),)
    layout = (sizes, source_steps, result_steps, rows, columns, row_step, column_step)
    copy_kernel[grid](source.view(bits), result.view(bits), *layout, _TILE)
    return result


def _merged(source: Tensor) -> list[tuple[int, int, int]]:
    """Each dimension's size and its strides in the source and the result, with runs of them made one."""
    dims: list[tuple[int, int, int]] = []
    dense = 1
    for size, step in zip(reversed(source.shape), reversed(source.stride()), strict=True):
        if dims and step == dims[-1][0] * dims[-1][1]:
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        elif size != 1:
            dims.append((size, step, dense))
        dense *= size
    return dims[::-1]


def _run(source: Tensor) -> Tensor:
    if source.numel() and not source.is_neg() and uses_triton(source.device.type):
        with torch.cuda.device_of(source), UnlessItFails():
            if (result := copy_in_tiles(source)) is not None:
                return result
    return dense_copy_twin(source)


_LIBRARY.impl("dense_copy", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "snugfit::dense_copy", lambda source: source.new_empty(source.shape), lib=_LIBRARY
)
