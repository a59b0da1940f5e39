"""What one operator call costs: FLOPs, temporaries and time."""

# Importing a family of operators files its entries in the tables.
from snugfit_meta_prop._cost import (  # noqa: F401
    attention,
    convolutions,
    gradients,
    images,
    indexing,
    kernels,
    norm_gradients,
    norms,
    scatters,
    window_gradients,
)
from snugfit_meta_prop._cost.allocator import rounded, without_remainder
from snugfit_meta_prop._cost.price import pricer
from snugfit_meta_prop._cost.products import repeated_weight_bytes

__all__ = ["pricer", "repeated_weight_bytes", "rounded", "without_remainder"]
