"""Where `padded_linear` goes. It divides and is priced as any linear layer.

It makes logits that only the fused cross-entropy reads. That pads their gradient too, and it then also does
the two products that read the gradient.
"""

from typing import Any

import torch
from torch import fx

from snugfit.plugin import Match, Rewrite
from snugfit_kernels._common.alignment import ALIGNED_ELEMENTS
from snugfit_kernels._common.sizes import HALF_DTYPES
from snugfit_kernels._linear.rules import PRODUCTS

aten, ours = torch.ops.aten, torch.ops.snugfit

_PADDED_ON = ("cuda",)
_LOSS = (ours.cross_entropy_rows.default, ours.cross_entropy_gradient.default)


def _replace(match: Match) -> Any:
    result, right, bias = match.value(match.node), match["right"], match["bias"]
    if result.device.type not in _PADDED_ON or result.dtype not in HALF_DTYPES:
        return None
    if match.value(right).ndim != 2 or match.value(match["source"]).ndim < 2:
        return None
    if bias is not None and match.value(bias).shape != result.shape[-1:]:
        return None
    if not (_is_for_loss(match, match.node) if _is_odd(result.shape[-1]) else _reads_gradient(match)):
        return None
    weight = right if match["linear"] is not None else match.transpose(right)
    return match(ours.padded_linear.default, match["source"], weight, bias)


def _is_odd(size: int) -> bool:
    """A test of a symbolic size would limit the plan to the sizes with one remainder."""
    return type(size) is int and size % ALIGNED_ELEMENTS > 0


def _reads_gradient(match: Match) -> bool:
    source, result = match["source"], match.value(match.node)
    while source.target in (aten.reshape.default, aten.permute.default):
        source = source.args[0]
    is_gradient = source.target is ours.cross_entropy_gradient.default
    return is_gradient and _is_odd(match.value(source).shape[1]) and type(result.shape[-1]) is int


def _is_for_loss(match: Match, logits: fx.Node) -> bool:
    """A `reshape` that keeps the rows whole is a view, gaps or none."""
    classes = match.value(logits).shape[-1]
    return all(
        user.target in _LOSS
        or (
            user.target is aten.reshape.default
            and match.value(user).shape[-1:] == (classes,)
            and _is_for_loss(match, user)
        )
        for user in logits.users
    )


REWRITE = Rewrite(PRODUCTS, _replace, stage="last")
