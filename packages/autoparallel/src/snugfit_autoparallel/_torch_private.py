"""The parts of torch that are private, or that differ between its versions."""

from typing import Any

import torch
import torch.distributed as dist


def process_group(name: str) -> dist.ProcessGroup:
    c10d: Any = dist.distributed_c10d
    group: dist.ProcessGroup = c10d._resolve_process_group(name)
    return group


def holders_of(tensor: torch.Tensor) -> int:
    """How many tensors and storages share its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def all_gather_single(*args: Any, **kwargs: Any) -> None:
    _first_of("all_gather_single", "all_gather_into_tensor")(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> None:
    _first_of("reduce_scatter_single", "reduce_scatter_tensor")(*args, **kwargs)


def _first_of(name: str, older_name: str) -> Any:
    return getattr(dist, name if hasattr(dist, name) else older_name)


def tensor_tables(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. Writing here goes past its hooks."""
    return module._parameters, module._buffers


def relist_weights(module: Any) -> None:
    """A recurrent layer keeps a list of its weights, and renews it in a trace. That must not be replayed."""
    if isinstance(module, torch.nn.RNNBase):
        module._init_flat_weights()
        lists = {name: vars(module)[name] for name in ("_flat_weights", "_flat_weight_refs")}
        module.register_forward_hook(lambda layer, *_: layer.__dict__.update(lists))
