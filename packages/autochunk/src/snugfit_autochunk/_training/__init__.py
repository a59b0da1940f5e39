"""Fits a training step: what to keep, what to recompute, and what to loop over."""
