"""Tells snugfit how the 4-bit kernels of bitsandbytes divide, and what they take. It has only hooks."""

__all__: list[str] = []
