"""What one operator call costs: FLOPs, temporaries and time."""

from snugfit_meta_prop._cost import gradients, kernels, norm_gradients, window_gradients
from snugfit_meta_prop._cost.allocator import rounded
from snugfit_meta_prop._cost.price import pricer
from snugfit_meta_prop._cost.products import repeated_weight_bytes

__all__ = [
    "gradients",
    "kernels",
    "norm_gradients",
    "pricer",
    "repeated_weight_bytes",
    "rounded",
    "window_gradients",
]
