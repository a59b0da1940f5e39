"""Runs a sharded model on its ranks."""
