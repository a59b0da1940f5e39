"""A float32 linear layer on the tensor cores."""
