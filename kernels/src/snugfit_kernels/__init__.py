"""Fused kernels for snugfit, each beside the plain PyTorch twin that defines its meaning."""

from . import _keyed_mask  # noqa: F401  (defines an operator)
from ._attention import attention, attention_workspace
from ._dense_copy import dense_copy, dense_copy_twin
from ._twin import attention_twin

__all__ = ["attention", "attention_twin", "attention_workspace", "dense_copy", "dense_copy_twin"]
