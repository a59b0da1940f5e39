"""This rank's part of a parameter that `fully_shard` or tensor parallelism has turned into a DTensor.

Every rank makes the whole value from the same recipe and keeps its part, so the world size changes nothing.
"""

from typing import Any

import torch
from torch import nn

from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import tripwires
from snugfit_fx_tracing._lazy.recipes import ViewLayout


def original(module: nn.Module, attribute: str, sharded: Any, storages: set[int]) -> torch.Tensor | None:
    """The recorded parameter that `sharded` was cut from, unless something else may have happened to it.

    `fully_shard` goes round the module's `__setattr__`, which leaves the module's mark on the old parameter.
    `storages` are those that it made: a DTensor that was assigned or converted has another.
    The one DTensor that may be assigned is a view of this rank's part of the old parameter.
    """
    from torch.distributed.tensor import Replicate, Shard

    whole: torch.Tensor | None = vars(module).get(tripwires.MARK, {}).get(attribute)
    local = private.local_shard(sharded)
    if whole is None or local is None or (whole.shape, whole.dtype) != (sharded.shape, sharded.dtype):
        return None
    if private.version(sharded) or private.version(local):
        return None
    if any(type(placement) not in (Shard, Replicate) for placement in sharded.placements):
        return None
    with private.unobserved():
        part, storage = _part(whole, sharded), private.meta_storage(local)
        if id(storage) in storages:
            return whole if part.shape == local.shape else None
        is_view = storage is private.meta_storage(whole) and ViewLayout.of(local) == ViewLayout.of(part)
        return whole if is_view else None


def why_not(tensor: torch.Tensor) -> str:
    if private.local_shard(tensor) is None:
        return "is a sparse tensor or a tensor subclass, which has no recipe. Make it once the model is real"
    return (
        "is a DTensor whose values are unknown. Build the model inside LazyInitContext, call `fully_shard` "
        "or `transformer_mlp_pass` after the context, and change nothing more until the model is real"
    )


def shard_of(value: torch.Tensor, sharded: Any) -> torch.Tensor:
    """A DTensor like `sharded`, on its mesh's device, that holds a copy of this rank's part of `value`."""
    from torch.distributed.tensor import DTensor

    mesh = sharded.device_mesh
    local = _part(value, sharded).to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    shape, stride = sharded.shape, sharded.stride()
    return DTensor.from_local(local, mesh, sharded.placements, shape=shape, stride=stride).detach()


def _part(value: torch.Tensor, sharded: Any) -> torch.Tensor:
    mesh = sharded.device_mesh
    for axis, placement in enumerate(sharded.placements):
        if placement.is_shard():
            length = value.size(placement.dim)
            each = -(-length // mesh.size(axis))
            start = min(each * mesh.get_local_rank(axis), length)
            value = value.narrow(placement.dim, start, min(each, length - start))
    return value
