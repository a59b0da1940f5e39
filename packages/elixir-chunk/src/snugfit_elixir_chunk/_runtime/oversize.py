"""A weight that is larger than the cache's blocks, and stays on the host while operators use it.

The device addresses its memory, so any operator works, and a lookup reads only the rows that it needs. A
product would read each element once for each tile of its other operand, so it is given pieces on the device.
"""

from typing import Any

import torch
from torch import Tensor

from snugfit.internal.devices import addressable
from snugfit.internal.operators import substitute
from snugfit_elixir_chunk import _torch_private as private
from snugfit_elixir_chunk._chunks.pool import Block, BlockSpec

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)
# In inference mode these arrive whole.
_MADE_OF_PRODUCTS = (aten.linear.default, aten.matmul.default)
_ALIGNMENT = 8


class HostBlock(Block):
    """A fused chunk's block, in the memory of its shard on the host."""

    def __init__(self, shard: Tensor, device: torch.device) -> None:
        self.spec, self._is_occupied = BlockSpec(len(shard), shard.dtype), False
        with torch.inference_mode(False):
            self.payload = addressable(shard.view(torch.uint8), device, shard.dtype)


class OversizeWeight(Tensor):
    _plain: Tensor
    _piece_bytes: int
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, plain: Tensor, piece_bytes: int) -> Tensor:
        with torch.inference_mode(False):
            weight = private.with_class(cls, plain)
        weight._plain, weight._piece_bytes = plain, piece_bytes
        return weight

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _MADE_OF_PRODUCTS:
            return op.decompose(*args, **kwargs or {})
        plain, options = substitute((tuple(args), kwargs or {}), cls, lambda each: each._plain)
        if op in _PRODUCTS and isinstance(args[-1], cls):
            return _by_columns(op, plain, options, args[-1]._piece_bytes)
        if op in _PRODUCTS and isinstance(args[-2], cls):
            flipped = [
                *(each.expand(len(plain[-2]), plain[-1].shape[1]).T for each in plain[:-2]),
                plain[-1].T,
                plain[-2].T,
            ]
            return _by_columns(op, flipped, options, args[-2]._piece_bytes, is_flipped=True)
        result = op(*plain, **options)
        if private.is_pure_view(op) and isinstance(first := args[0], cls):
            return substitute(result, Tensor, lambda view: cls.of(view, first._piece_bytes))
        return result


def _by_columns(op: Any, operands: Any, options: Any, piece_bytes: int, is_flipped: bool = False) -> Tensor:
    """Each column of the result is one whole sum, so pieces add no rounding."""
    *biases, left, weight = operands
    shape = len(left), weight.shape[1]
    result: Tensor = left.new_empty(shape[::-1]).T if is_flipped else left.new_empty(shape)
    count = max(piece_bytes // max(len(weight) * weight.itemsize, 1), 1)
    count = count // _ALIGNMENT * _ALIGNMENT or count
    for start in range(0, shape[1], count):
        part = slice(start, start + count)
        own = (bias.expand(shape)[:, part] for bias in biases)
        op.overloadpacket.out(*own, left, weight[:, part].clone(), **options, out=result[:, part])
    return result.T if is_flipped else result
