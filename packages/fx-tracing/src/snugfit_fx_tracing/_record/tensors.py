"""What the recorder needs to know of a tensor, be it real or traced."""

from collections.abc import Iterable

import torch

from snugfit.internal.calls import Fetched, leaf_behind
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._traced import traced_of, value_of


def metadata_of(tensor: torch.Tensor) -> TensorMetadata:
    if (traced := traced_of(tensor)) and traced.computed is None:
        return traced.metadata
    if reason := why_not_ordinary(tensor := value_of(tensor)):
        raise NotImplementedError(reason)
    return TensorMetadata.of(tensor)


def gradient_state(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Whether it is a leaf that collects a gradient, and whether it already has one to add to."""
    tensor = leaf_behind(tensor)
    collects = tensor.requires_grad and tensor.is_leaf
    return collects, collects and (isinstance(tensor, Fetched) or tensor.grad is not None)


def is_ordinary(tensor: torch.Tensor) -> bool:
    return why_not_ordinary(tensor) is None


def why_not_ordinary(tensor: torch.Tensor) -> str | None:
    if private.is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor):
        return not_fitted(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a tensor is sparse, nested or quantised"
    return None


def not_fitted(tensor: torch.Tensor) -> str:
    return f"operators on a {type(tensor).__name__}, a tensor subclass, are not fitted,"


def first_obstacle(tensors: Iterable[torch.Tensor]) -> str | None:
    return next(filter(None, map(why_not_ordinary, tensors)), None)


def first_subclass(tensors: Iterable[torch.Tensor]) -> str | None:
    found = next(filter(private.has_own_code, tensors), None)
    return None if found is None else f"it is given or makes a {type(found).__name__}, a tensor subclass,"
