"""Multiplies a tensor in place by a number on its device, and touches nothing if that number is 1.

A loss's gradient is nearly always 1, but asking would stall the host until the card has caught up.
"""

import torch
from torch import Tensor

from snugfit_kernels._common.sizes import HALF_DTYPES
from snugfit_kernels._common.switch import UnlessItFails, uses_triton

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
    if is_served and (count := tensor.numel()) >= _FEWEST_ELEMENTS and uses_triton(tensor.device.type):
        with torch.cuda.device_of(tensor), UnlessItFails():
            from snugfit_kernels._gradients.triton_scale import scale_kernel

            scale_kernel[(-(-count // _TILE),)](tensor, factor, count, _TILE, num_warps=_WARPS)
            return
    scale_twin(tensor, factor)
