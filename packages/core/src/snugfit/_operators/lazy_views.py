"""Conjugate and negative views, whose values differ from their memory's. Metadata leaves these flags out."""

from collections.abc import Sequence
from typing import Any

import torch

LazyBits = tuple[bool, bool]
"""Whether a tensor is a conjugate view, and whether a negative one."""
NOT_LAZY: LazyBits = (False, False)

aten = torch.ops.aten


def lazy_bits(tensor: torch.Tensor) -> LazyBits:
    return tensor.is_conj(), tensor.is_neg()


def lazy_bits_after(op: Any, own: LazyBits, alias: int | None, given: Sequence[LazyBits]) -> LazyBits:
    """Of a result that has `own` where no input is lazy, and that is a view of the input `alias`, if any."""
    if alias is None:
        return own
    conjugate, negative = given[alias]
    if op is aten.real.default or op is aten.imag.default:
        return False, negative ^ (conjugate and op is aten.imag.default)
    return conjugate ^ own[0], negative ^ own[1]
