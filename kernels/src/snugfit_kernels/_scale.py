"""Multiplies a tensor in place by a number on its device, and touches nothing if that number is 1.

A loss's gradient is nearly always 1, but asking would stall the host until the card has caught up.
"""

import torch
from torch import Tensor

from ._operator import uses_triton
from ._problem import HALF_DTYPES

_TILE, _WARPS = 8192, 8
# Below this, the launch from Python costs more than the pass that it saves.
_FEWEST_ELEMENTS = 1 << 20


def scale_twin(tensor: Tensor, factor: Tensor) -> None:
    """A factor with no dimensions would first be rounded to the tensor's dtype."""
    tensor.mul_(factor.reshape([1] * tensor.ndim))


def scale_(tensor: Tensor, factor: Tensor) -> None:
    is_served = {tensor.dtype, factor.dtype} <= {torch.float32, *HALF_DTYPES} and tensor.is_contiguous()
    # Autograd's own zeros have no memory, and a negative view has not yet been negated.
    is_served = is_served and bool(factor.data_ptr()) and not factor.is_neg()
    if not is_served or tensor.numel() < _FEWEST_ELEMENTS or not uses_triton(tensor.device.type):
        scale_twin(tensor, factor)
        return
    from ._triton_scale import scale_kernel

    with torch.cuda.device_of(tensor):
        scale_kernel[(-(-tensor.numel() // _TILE),)](tensor, factor, tensor.numel(), _TILE, num_warps=_WARPS)
