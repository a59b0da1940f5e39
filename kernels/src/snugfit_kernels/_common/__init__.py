"""What the kernels share: how they are defined, launched, and replaced by their twins."""
