"""Lets snugfit fit a diffusers pipeline."""

__all__: list[str] = []
