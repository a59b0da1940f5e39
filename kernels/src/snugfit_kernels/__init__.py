"""Fused kernels for snugfit, each beside the plain PyTorch twin that defines its meaning."""

from ._attention import attention, attention_workspace
from ._twin import attention_twin

__all__ = ["attention", "attention_twin", "attention_workspace"]
