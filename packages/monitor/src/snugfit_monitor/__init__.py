"""Measure PyTorch's peak memory on CUDA and CPU against a budget."""
