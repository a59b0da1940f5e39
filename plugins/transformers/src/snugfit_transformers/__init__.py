"""Lets snugfit name a transformers model as `hf:NAME`. It is a plugin, with nothing to import."""

__all__: list[str] = []
