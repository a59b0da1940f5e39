"""Optimizer steps on flat tensors."""
