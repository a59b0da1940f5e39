"""The meters behind `snugfit.watch` and `snugfit watch`: torch's allocators, NVML and resident memory."""

__all__: list[str] = []
