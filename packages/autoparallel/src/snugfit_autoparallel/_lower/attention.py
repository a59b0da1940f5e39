"""Attention whose queries and keys are both split along one axis of the mesh, as in Ring Attention (arXiv
2310.01889).

A rank's queries meet each rank's keys in turn, and the results are merged by their log-sum-exp. No rank ever
holds more than two shards of the keys. The backward pass takes the same turns, and sends each shard's
gradients home.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import snugfit_kernels.internal  # noqa: F401
from snugfit.internal.calls import Sealed
from snugfit.internal.sizes import are_equal, from_torch, resolved, to_torch
from snugfit_autoparallel._comm.operators import communicate
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._spec import Interval
from snugfit_autoparallel._strategies.windows import shards_of

ours = torch.ops.snugfit
# A shard whose keys are all hidden from a query still gives a finite result, whose share is then 0.
_HIDDEN = -1e30


@dataclass(frozen=True)
class Ring(Sealed):
    rank: Rank
    axis: int
    lengths: tuple[int, int]
    """Of all the queries, and of all the keys."""
    is_causal: bool
    scale: float

    def shards(self, of_keys: bool) -> list[Interval]:
        return shards_of(to_torch(resolved(self.lengths[of_keys])), [self.rank.mesh_shape[self.axis]])

    def turns(self, key: Tensor, value: Tensor, mask: Tensor | None) -> Iterator[tuple[int, list[Any]]]:
        """For each: the operands of `snugfit::attention` after the query."""
        shards, own = self.shards(True), self.rank.coordinate[self.axis]
        for step in range(len(shards)):
            keys, longest = shards[(own - step) % len(shards)], shards[0].length
            blocks = (self.passed(x, step) for x in (key, value))
            yield step, [*blocks, *self._masks(keys, longest, mask, key), _HIDDEN, self.scale]

    def passed(self, tensor: Tensor, step: int) -> Tensor:
        return communicate("rotate", tensor.contiguous(), self.axis, self.rank, step) if step else tensor

    def _masks(
        self, keys: Interval, longest: int, mask: Tensor | None, like: Tensor
    ) -> tuple[list[Tensor], Any]:
        """The biases, and which scores are kept. Short shards have been padded."""
        places, biases, keeps = torch.arange(longest, device=like.device) + keys.start, [], []
        if not are_equal(*from_torch((self.shards(True)[-1].length, longest))):
            keeps.append(places < keys.stop)
        if self.is_causal:
            own = self.shards(False)[self.rank.coordinate[self.axis]]
            keeps.append(places <= torch.arange(own.start, own.stop, device=like.device)[:, None])
        if mask is not None:
            part = mask if mask.shape[-1] == 1 else padded(mask[..., keys.start : keys.stop], -1, longest)
            if mask.dtype == torch.bool:
                keeps.append(part)
            else:
                biases.append(part)
                keeps.append(part > -math.inf)
        keep = reduce(operator.and_, keeps) if keeps else None
        return biases, keep if keep is None or keep.ndim > 1 else keep[None]


def padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    """`dim` counts from the end."""
    missing = length - tensor.shape[dim]
    if are_equal(from_torch(missing), 0):
        return tensor
    return torch.constant_pad_nd(tensor, [*[0, 0] * (-dim - 1), 0, missing])


def ring_attention(named: dict[str, Any], rank: Rank, axis: int, lengths: tuple[int, int]) -> Tensor:
    query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    scale = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    ring = Ring(rank, axis, lengths, named["is_causal"], scale)
    key, value = (padded(each, -2, ring.shards(True)[0].length).unsqueeze(-3) for each in (key, value))
    grouping = key.shape[-4], query.shape[-3] // key.shape[-4]
    if mask is not None and mask.ndim > 2:
        mask = mask.unflatten(-3, (1, 1) if mask.shape[-3] == 1 else grouping)
    result: Tensor = RingAttention.apply(query.unflatten(-3, grouping), key, value, mask, ring)
    return result.flatten(-4, -3)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, ring: Ring
    ) -> Tensor:
        merged: Any = None
        for _, operands in ring.turns(key, value, mask):
            part, top, log_total = ours.attention_with_statistics.default(query, *operands)
            del operands
            total = log_total.exp2()
            merged = (part.float(), top, total) if merged is None else _merged(merged, part, top, total)
        result, top, total = merged
        if mask is not None:  # As in torch, a query that sees no key gives zeros.
            result = result * (top > _HIDDEN / 2)
        output: Tensor = result.to(query.dtype)
        ctx.ring = ring
        ctx.save_for_backward(query, key, value, mask, output, top, total.log2())
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, mask, result, *statistics), totals = ctx.saved_tensors, list[Tensor]()
        gradient = gradient if mask is None else gradient * (statistics[0] > _HIDDEN / 2)
        for step, (*operands, fill, scale) in ctx.ring.turns(key, value, mask):
            given = gradient, query, *operands
            of_query, offsets = ours.attention_query_gradient.default(
                *given, [result, *statistics], fill, scale
            )
            of_keys = ours.attention_key_value_gradients.default(
                *given, [offsets, *statistics], fill, scale, True
            )
            del given, operands
            found = [
                of_query if totals else of_query.float(),
                *(ctx.ring.passed(x.sum(-3, keepdim=True), -step) for x in of_keys),
            ]
            totals = [a + b for a, b in zip(totals, found, strict=True)] if totals else found
            del of_query, of_keys, found
        pairs = zip(totals, ctx.needs_input_grad, strict=False)
        return *(each.to(query.dtype) if flag else None for each, flag in pairs), None, None


def _merged(so_far: Sequence[Tensor], part: Tensor, its_top: Tensor, its_total: Tensor) -> Any:
    result, top, total = so_far
    highest = torch.maximum(top, its_top)
    old, new = total * (top - highest).exp(), its_total * (its_top - highest).exp()
    total = old + new
    return result * (old / total) + part * (new / total), highest, total
