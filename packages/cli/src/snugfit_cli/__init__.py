"""The `snugfit` command."""

__all__: list[str] = []
