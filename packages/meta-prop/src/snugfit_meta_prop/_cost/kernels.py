"""The temporaries, FLOPs and time of our own kernels."""

from __future__ import annotations

import torch

from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels._add_product import cublas_widens, widening_workspace
from snugfit_kernels._keyed_mask import keyed_mask_workspace
from snugfit_meta_prop._cost.flops import ACCUMULATING_PRODUCTS
from snugfit_meta_prop._cost.products import _gemm
from snugfit_meta_prop._cost.seconds import Rates
from snugfit_meta_prop._cost.tables import TEMPORARIES, WORK, Outputs
from snugfit_meta_prop._operators import entry

ours = torch.ops.snugfit

# A call of one of our operators goes through Python and Triton's launcher.
_LAUNCHES = 4


@entry(TEMPORARIES, [ours.keyed_mask.default])
def _mask_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    return [keyed_mask_workspace(outputs[0].shape, outputs[0].device.type)]


@entry(WORK, [ours.keyed_mask.default])
def _mask_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """The hash is about 25 instructions on 32-bit integers, each the time of four FLOPs."""
    return max(100 * output.numel / rates.fp32_flops, moving, _LAUNCHES * rates.launch_seconds)


@entry(TEMPORARIES, ACCUMULATING_PRODUCTS)
def _product_workspace(call: OpCall, outputs: Outputs) -> list[int]:
    total, left, right = call.inputs
    if left.dtype == total.dtype or cublas_widens(left.dtype, total.device.type):
        return _gemm(call.inputs, total)
    return [widening_workspace(left.shape, right.shape, total.device.type)]
