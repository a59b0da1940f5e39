"""Picks a strategy for each node: the fastest set that fits. It sees only numbers."""
