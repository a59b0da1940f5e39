"""A call of the user's model, taken apart into tensors and structure."""
