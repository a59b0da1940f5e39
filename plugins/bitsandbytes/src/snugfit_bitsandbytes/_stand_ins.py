"""Layers with the memory and the work of quantised ones, for the command to trace.

The real layers cannot be traced without their values, and importing bitsandbytes takes a second.
"""

import math
from typing import Any

import torch
from torch import nn

# With double quantisation, 64 weights share a scale of one byte, and 256 of those share one in float32.
_BLOCK, _SCALE_BLOCK = 64, 256
# The tables of 16 and of 256 codes, and an offset, in float32.
_TABLE_BYTES = 4 * (16 + 256 + 1)


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, bits: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._bits, blocks = bits, math.ceil(layer.weight.numel() / _BLOCK)
        scales = blocks + 4 * math.ceil(blocks / _SCALE_BLOCK) + _TABLE_BYTES
        self.weight = _packed(math.ceil(layer.weight.numel() * bits / 8))
        self.scales = _packed(scales if bits == 4 else 4 * self.out_features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product: Any = _Product.apply
        result: torch.Tensor = product(x, self.weight, self.out_features, self._bits)
        return result if self.bias is None else result + self.bias.to(result.dtype)


def _packed(size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)


def _unpacked(codes: torch.Tensor, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return codes[:columns].expand(rows, columns).to(dtype, memory_format=torch.contiguous_format)


class _Product(torch.autograd.Function):
    """Each pass unpacks the weight anew. In 8 bits it keeps its input, and sums in four bytes."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, codes: torch.Tensor, rows: int, bits: int) -> torch.Tensor:
        ctx.save_for_backward(codes, *[x] * (bits == 8))
        ctx.columns = x.shape[-1]
        result = nn.functional.linear(x, _unpacked(codes, rows, ctx.columns, x.dtype))
        return result if bits == 4 else result.to(torch.int32).to(torch.float32).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        (cotangent,) = cotangents
        weight = _unpacked(ctx.saved_tensors[0], cotangent.shape[-1], ctx.columns, cotangent.dtype)
        return cotangent @ weight, None, None, None
