"""The `memory_budget` marker and fixture for pytest."""

__all__: list[str] = []
