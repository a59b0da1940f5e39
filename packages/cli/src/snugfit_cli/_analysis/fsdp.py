"""The peer of a model on a mesh: FSDP2, with each repeated block sharded and checkpointed by itself."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint


def with_fsdp(model: nn.Module, mesh: DeviceMesh, dtype: torch.dtype | None) -> nn.Module:
    """In place. With a `dtype` it computes in that, and adds gradients up in float32."""
    policy = MixedPrecisionPolicy(dtype, torch.float32) if dtype else MixedPrecisionPolicy()
    for block in _blocks(model):
        _checkpointed(block)
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of one class."""
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(set(map(type, children))) == 1
    if is_list and all(list(each.children()) and not isinstance(each, nn.ModuleList) for each in children):
        yield from children
    else:
        for child in children:
            yield from _blocks(child)


def _checkpointed(block: nn.Module) -> None:
    forward = block.forward

    def again(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    vars(block)["forward"] = again
