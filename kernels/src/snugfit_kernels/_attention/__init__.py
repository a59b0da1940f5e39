"""Attention with biases and a mask, which never stores its scores."""
