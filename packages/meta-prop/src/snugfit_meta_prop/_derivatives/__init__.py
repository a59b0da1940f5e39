"""Builds a call's derivative from other calls', or reads it from autograd."""
