"""The meters behind `snugfit.watch`: the CUDA allocator and NVML, and the CPU allocator."""

__all__: list[str] = []
