"""Lets snugfit fit a training loop under accelerate."""

__all__: list[str] = []
