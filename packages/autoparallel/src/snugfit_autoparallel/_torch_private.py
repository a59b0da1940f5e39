"""The parts of torch that are private, or that differ between its versions."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def process_group(name: str) -> dist.ProcessGroup:
    c10d: Any = dist.distributed_c10d
    group: dist.ProcessGroup = c10d._resolve_process_group(name)
    return group


def all_gather_single(*args: Any, **kwargs: Any) -> None:
    _first_of("all_gather_single", "all_gather_into_tensor")(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> None:
    _first_of("reduce_scatter_single", "reduce_scatter_tensor")(*args, **kwargs)


def _first_of(name: str, older_name: str) -> Any:
    return getattr(dist, name if hasattr(dist, name) else older_name)
