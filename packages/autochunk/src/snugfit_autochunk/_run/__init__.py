"""Runs a planned training step under autograd."""
