"""Runs a model's Python on tensors with no data, and records its operators as a graph."""
