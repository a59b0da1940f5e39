"""Triton kernels for snugfit, each beside a plain PyTorch twin."""
