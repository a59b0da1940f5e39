"""Torch's private interfaces, as the fitter uses them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def unobserved() -> Iterator[None]:
    """A dispatch mode of the user's, such as a FLOP counter, should not see planning's meta tensors."""
    with _disable_current_modes():
        yield


def is_transformed() -> bool:
    """Inside `torch.func.grad`, `vmap` or their kind, or under forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def has_storage(tensor: torch.Tensor) -> bool:
    """False for sparse, lazy and wrapped tensors, and for subclasses, which may do anything."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def uses_tf32(kind: str) -> bool:
    """`kind` is "matmul" or "convolution". The public flags raise once old and new settings are mixed."""
    backend = torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")


def attention_priority() -> tuple[int, ...]:
    """The order in which `scaled_dot_product_attention` tries its backends."""
    return tuple(torch._C._get_sdp_priority_order())


def allow_writes_with_gradients(results: Iterable[torch.Tensor]) -> None:
    """A graph that needs no gradients runs with them off, and autograd refuses such a write into a view that
    was taken so. The model may have taken it with them on, or have returned no view at all."""
    autograd: Any = torch._C._autograd
    for each in results:
        is_ours = has_storage(each) and each._is_view() and not each.requires_grad
        if is_ours and autograd._get_creation_meta(each) == autograd.CreationMeta.NO_GRAD_MODE:
            autograd._set_creation_meta(each, autograd.CreationMeta.DEFAULT)
