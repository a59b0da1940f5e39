"""Finds an RMS norm spelled out as `x * rsqrt(mean(x ** 2) + eps)`, with its casts and weight."""

import torch
from torch import fx

from snugfit.internal.layouts import HALF, is_contiguous
from snugfit.plugin import Match, OneOf, Op, Rewrite

aten = torch.ops.aten

# Elsewhere `rms_norm` is itself spelled out.
_FUSED_ON = ("cuda",)


def _fuse(match: Match) -> fx.Node | None:
    wide, eps, weight = match["wide"], match["eps"], match["weight"]
    value = match.value(wide)
    if (
        value.device.type not in _FUSED_ON
        or value.dtype != torch.float32
        or not value.numel
        or not value.ndim
    ):
        return None
    if not isinstance(eps, float) or list(match["dims"] or ()) not in ([-1], [value.ndim - 1]):
        return None
    narrow = wide.args[0] if wide.target is aten._to_copy.default else wide
    if match.value(narrow).dtype not in HALF or match.value(narrow).device != value.device:
        narrow = wide
    # The kernel widens as it reads and rounds as it writes.
    source = wide if match["rounded"] is None else narrow
    if match["rounded"] is not None and (
        narrow is wide or match.value(match["rounded"])[2:] != match.value(narrow)[2:]
    ):
        return None
    value = match.value(source)
    if match["scaled"] not in (wide, narrow) or not is_contiguous(value) or not match.is_steady(narrow):
        return None
    given = match.value(weight) if isinstance(weight, fx.Node) else None
    is_alike = given is not None and (given.shape, *given[2:]) == (value.shape[-1:], *value[2:])
    if weight is not None and (not is_alike or weight in (match["result"], match["rounded"])):
        return None
    return match.one(aten.rms_norm.default, source, [value.shape[-1]], weight, eps)


_MEAN = Op([aten.mean.dim], [Op([aten.pow.Tensor_Scalar], ["wide", 2]), "dims", True])
_ROOT = Op([aten.rsqrt.default], [Op([aten.add.Tensor, aten.add.Scalar], [_MEAN, "eps"])])
_SCALED = Op([aten.mul.Tensor], ["scaled", _ROOT], "result")
_ROUNDED = OneOf([Op([aten._to_copy.default], [_SCALED, ...], "rounded"), _SCALED])
RMS_NORM = Rewrite(OneOf([Op([aten.mul.Tensor], [_ROUNDED, "weight"]), _ROUNDED]), _fuse)
