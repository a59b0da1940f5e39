"""Tells snugfit how the kernels of bitsandbytes divide, and where its layers keep their weights."""

__all__: list[str] = []
