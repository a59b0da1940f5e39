"""Reads and writes one weight's part of the shards, past the cache. The caller has met the other ranks."""

import torch

from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.stores import Weight, pieces

# In elements. It bounds the temporaries of a conversion between dtypes or devices.
_PIECE = 1 << 20


def gathered(weight: Weight, shard: torch.Tensor, ranks: Ranks, dtype: torch.dtype) -> torch.Tensor:
    """All of the weight's values in `shard` and its like on the other ranks, on the CPU."""
    weight.bundle.lanes.finish(*weight.bundle.fences)
    flat = torch.empty(weight.numel, dtype=dtype, device="cpu")
    mine, stored = weight.owned_by(ranks.rank)
    copy(flat[mine], shard[stored])
    for rank in range(ranks.size):
        ranks.broadcast(flat[weight.owned_by(rank)[0]], rank)
    return flat.view(weight.spec.shape)


def on_device(weight: Weight, shard: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """The same as a new tensor on the device, as wide as the weight's master."""
    bundle, wide = weight.bundle, weight.spec.kind.state_dtype
    whole = gathered(weight, shard, ranks, shard.dtype) if ranks.size > 1 else shard[weight.owned_by(0)[1]]
    return whole.to(bundle.lanes.device, copy=True).view(weight.spec.shape).to(wide)


def put(weight: Weight, shard: torch.Tensor, whole: torch.Tensor) -> None:
    bundle = weight.bundle
    bundle.lanes.finish(*bundle.fences)
    mine, stored = weight.owned_by(bundle.group.rank)
    copy(shard[stored], whole.detach().expand(weight.spec.shape).reshape(-1)[mine])


def put_values(weight: Weight, whole: torch.Tensor) -> None:
    put(weight, weight.bundle.values.shard, whole)
    if weight.bundle.spec.kind.has_master:
        put(weight, weight.bundle.master, whole)


def follow_values(weight: Weight) -> None:
    """After a write into the rounded values. An element that did not change keeps its precise master."""
    bundle = weight.bundle
    if bundle.spec.kind.has_master:
        for piece in pieces(weight.owned_by(bundle.group.rank)[1], _PIECE):
            master = bundle.master[piece]
            values = bundle.values.shard[piece].to(master.device)
            master.copy_(torch.where(values == master.to(values.dtype), master, values))


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    for piece in pieces(slice(0, len(source)), _PIECE):
        target[piece].copy_(source[piece])
