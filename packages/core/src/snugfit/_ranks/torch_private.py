"""The private parts of DTensor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch


def local_of(tensor: Any) -> torch.Tensor:
    """A DTensor's own piece, with no history."""
    local: torch.Tensor = tensor._local_tensor
    return local


def wrapper_like(like: Any) -> Callable[[torch.Tensor], Any]:
    """Makes DTensors that lie as this one does. `from_local` would not leave a piece on the host."""
    cls, spec = type(like), like._spec

    def wrapped(local: torch.Tensor) -> Any:
        is_same = local.dtype == spec.tensor_meta.dtype
        own = (
            spec
            if is_same
            else dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
        )
        return cls(local, own, requires_grad=False)

    return wrapped


def with_local(like: Any, local: torch.Tensor) -> Any:
    return wrapper_like(like)(local)
