"""Gradients that only autograd can take of a library's fused kernel, as operators that a loop can divide.

Each makes the call again on the piece that it is given, so nothing but the call's operands need be saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit_kernels._common.operator import define
from snugfit_kernels._torch_private import attention_to_differentiate, with_autograd

# One head of so many positions is 256 tiles, which is enough to keep a large card busy.
_LONG = 1 << 15


def takes_turns(query_shape: Sequence[int]) -> bool:
    """The heads of a group then run one by one, as the kernels' workspace is for each query head."""
    return query_shape[2] > 1 and query_shape[3] >= _LONG


def _by_positions(like: Tensor) -> Tensor:
    """With the positions outside the heads, as the kernels lay out a gradient."""
    return like.new_empty(like.movedim(-2, 1).shape).movedim(1, -2)


def _attention_fake(cotangent: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    return _by_positions(query), _by_positions(key), _by_positions(value)


def _attention(cotangent: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    """The queries and the cotangent have their heads as (key heads, group)."""
    if not takes_turns(query.shape):
        found = _at_once(cotangent, query, key, value, *options)
        for at, each in enumerate(found):
            if not each.movedim(-2, 1).is_contiguous() or each.untyped_storage().nbytes() > each.nbytes:
                found[at] = _by_positions(each).copy_(each)
        return tuple(found)
    of_query, wide = _by_positions(query), torch.promote_types(key.dtype, torch.float32)
    totals = [each.new_zeros(each.shape, dtype=wide) for each in (key, value)]
    heads = (each.split(1, 2) for each in (cotangent, query, of_query))
    for its_cotangent, head, its_gradient in zip(*heads, strict=True):
        found = _at_once(its_cotangent, head, key, value, *options)
        its_gradient.copy_(found.pop(0))
        for total in totals:
            total.add_(found.pop(0))
    return of_query, _by_positions(key).copy_(totals[0]), _by_positions(value).copy_(totals[1])


def _at_once(
    cotangent: Tensor, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> list[Tensor]:
    with with_autograd():
        leaves: Any = [each.detach().requires_grad_() for each in (query.flatten(1, 2), key, value)]
        options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": query.shape[2] > 1}
        result = attention_to_differentiate(F.scaled_dot_product_attention, *leaves, **options)
        found = list(torch.autograd.grad(result, leaves, cotangent.flatten(1, 2)))
    return [found[0].unflatten(1, query.shape[1:3]), *found[1:]]


def _recurrent_fake(
    source: Tensor, states: list[Tensor], weights: list[Tensor], cotangents: Any, of_weights: bool, *rest: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (weights if of_weights else [source, *states])]


def _recurrent(
    source: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    cotangents: Sequence[Tensor],
    of_weights: bool,
    kind: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """The gradients of the weights, or else of the input and the first states."""
    with with_autograd():
        source, *states = (
            each.detach().contiguous().requires_grad_(not of_weights) for each in (source, *states)
        )
        weights = [each.detach().requires_grad_(of_weights) for each in weights]
        first = states if kind == "lstm" else states[0]
        results = getattr(torch, kind)(
            source, first, weights, has_biases, layers, 0.0, True, bidirectional, False
        )
        found = torch.autograd.grad(results, weights if of_weights else [source, *states], cotangents)
    # cuDNN gives views of one tensor, and a loop adds into each.
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


define(
    "fused_attention_gradients(Tensor cotangent, Tensor query, Tensor key, Tensor value, bool is_causal, "
    "float? scale) -> (Tensor, Tensor, Tensor)",
    _attention,
    _attention_fake,
)
define(
    "recurrent_gradients(Tensor input, Tensor[] hx, Tensor[] params, Tensor[] cotangents, bool of_weights, "
    "str kind, bool has_biases, int layers, bool bidirectional) -> Tensor[]",
    _recurrent,
    _recurrent_fake,
)
ATTENTION_GRADIENTS = torch.ops.snugfit.fused_attention_gradients.default
RECURRENT_GRADIENTS = torch.ops.snugfit.recurrent_gradients.default
