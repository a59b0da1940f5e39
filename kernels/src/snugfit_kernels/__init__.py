"""Fused kernels for snugfit, each beside the plain PyTorch twin that defines its meaning."""

# Importing these defines their operators.
from . import _add_product, _channel_norms, _cross_entropy, _keyed_mask, _layer_norm, _linear, _windows  # noqa: F401
from ._attention import attention, attention_workspace
from ._dense_copy import dense_copy, dense_copy_twin
from ._twin import attention_twin

__all__ = [
    "attention",
    "attention_twin",
    "attention_workspace",
    "dense_copy",
    "dense_copy_twin",
]
