"""Fused kernels for snugfit, each beside the plain PyTorch twin that defines its meaning."""

# Importing these defines their operators.
import snugfit_kernels._cross_entropy.operator
import snugfit_kernels._layer_norm.operator
import snugfit_kernels._linear.operator
import snugfit_kernels._padded_linear.operator  # noqa: F401
from snugfit_kernels._attention.operator import attention, attention_workspace
from snugfit_kernels._attention.twin import attention_twin
from snugfit_kernels._dense_copy.operator import dense_copy, dense_copy_twin
from snugfit_kernels._gradients import add_product, channel_norms, keyed_mask, windows  # noqa: F401

__all__ = ["attention", "attention_twin", "attention_workspace", "dense_copy", "dense_copy_twin"]
