"""What one operator call costs: FLOPs, temporaries and time."""

from snugfit_meta_prop._cost.allocator import rounded
from snugfit_meta_prop._cost.price import pricer

__all__ = ["pricer", "rounded"]
