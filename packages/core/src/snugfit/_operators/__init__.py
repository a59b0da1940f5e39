"""Tensors and operator calls without their data, and how a call's work divides."""
